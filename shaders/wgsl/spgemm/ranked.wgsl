// Sums for a window of up to COLUMNS neighbouring columns. A slot for each would fill a core's memory,
// and nothing would hide a workgroup's waits. So one walk marks the columns that occur, and further
// ones sum them SLOTS at a time, each in the slot of its rank.

#include spgemm/ordered

// The columns' marks follow those of the slots.
const MARK_WORDS = (SLOTS + COLUMNS) / 32u;

var<private> window: Task;
var<private> first_rank: u32;

fn column_of(task: Task, slot: u32) -> u32 {
    let rank = first_rank + slot;
    let last_word = (SLOTS + window.high - window.low) / 32u;
    var word = SLOTS / 32u;
#for s in LOG_WORDS
    let later_$s = min(word + (COLUMNS >> ($s + 6)), last_word);
    word = select(word, later_$s, before_word[later_$s] <= rank);
#end
    let bits = atomicLoad(&marks[word]);
    var bit = 0u;
#for s in 16 8 4 2 1
    bit += select(0u, $s, countOneBits(bits << (32u - $s - bit)) <= rank - before_word[word]);
#end
    return window.low + (32u * word + bit - SLOTS);
}

fn claim(task: Task, column: u32, adds: bool) -> u32 {
    let bit = SLOTS + (column - window.low);
    if adds {
        return marks_before(bit) - first_rank;
    }
    mark(bit);
    return NO_SLOT;
}

fn run(group: u32) {
    window = tasks[p.first_task + group];
    if is_skipped(window) {
        return;
    }
    let span = window.high - window.low + 1u;
    fill_marks(SLOTS, span, 0u);
    walk(window, false, false);
    let total = count_marks(SLOTS, span);
    var part = window;
    for (first_rank = 0u; first_rank < total; first_rank += SLOTS) {
        let slots = min(total - first_rank, SLOTS);
        if total > SLOTS {
            part.low = column_of(part, 0u);
            part.high = column_of(part, slots - 1u);
        }
        clear_sums(slots);
        fill_marks(0u, slots, 0xffffffffu);
        walk(part, true, total <= SLOTS);
        part.place += drain(part, slots);
        workgroupBarrier();
    }
    if thread == 0u {
        report(window, part.place - window.place);
    }
}
