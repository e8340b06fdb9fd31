// What the accumulators share whose slots are in the order of their columns. A bitmap marks the slots
// that occur, and its prefix counts give each one's place in the result.
//
// The kernel defines `column_of(task, slot)`, and MARK_WORDS: the slots' words and any of its own.

#include spgemm/walk

var<workgroup> marks: array<atomic<u32>, MARK_WORDS>;
var<workgroup> before_word: array<u32, MARK_WORDS>;

fn is_marked(bit: u32) -> bool {
    return (atomicLoad(&marks[bit / 32u]) & (1u << (bit % 32u))) != 0u;
}

fn mark(bit: u32) {
    // Atomics on one word run one after another, and loads of it do not.
    if !is_marked(bit) {
        atomicOr(&marks[bit / 32u], 1u << (bit % 32u));
    }
}

// Gives every word of `bits` bits from `first` on the same value.
fn fill_marks(first: u32, bits: u32, value: u32) {
    for (var bit = 32u * thread; bit < bits; bit += 32u * THREADS) {
        atomicStore(&marks[(first + bit) / 32u], value >> (32u - min(bits - bit, 32u)));
    }
}

// Counts the marks among `bits` from `first` on, and readies `marks_before`. Ends with a barrier.
fn count_marks(first: u32, bits: u32) -> u32 {
    let words = (bits + 31u) / 32u;
    let each = (words + THREADS - 1u) / THREADS;
    let start = first / 32u + thread * each;
    let end = min(start + each, first / 32u + words);
    var count = 0u;
    for (var word = start; word < end; word++) {
        count += countOneBits(atomicLoad(&marks[word]));
    }
    var prefix = team_prefix(count);
    for (var word = start; word < end; word++) {
        before_word[word] = prefix.before;
        prefix.before += countOneBits(atomicLoad(&marks[word]));
    }
    workgroupBarrier();
    return prefix.total;
}

fn marks_before(bit: u32) -> u32 {
    return before_word[bit / 32u] + countOneBits(atomicLoad(&marks[bit / 32u]) & ((1u << (bit % 32u)) - 1u));
}

fn clear_sums(slots: u32) {
    for (var slot = thread; slot < slots; slot += THREADS) {
        clear_sum(slot);
    }
}

// Emits the marked slots that the filters keep, and returns how many they are.
fn drain(task: Task, slots: u32) -> u32 {
#if FILTERS
    for (var slot = thread; slot < slots; slot += THREADS) {
        if is_marked(slot) && !is_kept(task, column_of(task, slot), sum_at(slot)) {
            atomicAnd(&marks[slot / 32u], ~(1u << (slot % 32u)));
        }
    }
    workgroupBarrier();
#end
    let count = count_marks(0u, slots);
#if WRITES
    for (var slot = thread; slot < slots; slot += THREADS) {
        if is_marked(slot) {
            emit(task.place + marks_before(slot), column_of(task, slot), sums[slot]);
        }
    }
#end
    return count;
}
