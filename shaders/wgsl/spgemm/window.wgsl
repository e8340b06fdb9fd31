// Long rows: a workgroup sums up to SLOTS neighbouring columns, each in the slot of its own number.
// A bitmap marks the columns that occur, and its prefix counts give each one's place in the result.

#include spgemm/walk

const WORDS = SLOTS / 32u;

var<workgroup> present: array<atomic<u32>, WORDS>;
var<workgroup> before_word: array<u32, WORDS>;

fn is_present(slot: u32) -> bool {
    return (atomicLoad(&present[slot / 32u]) & (1u << (slot % 32u))) != 0u;
}

fn claim(task: Task, column: u32) -> u32 {
    let slot = column - task.low;
    // Atomics on one word run one after another, and loads of it do not.
    if !is_present(slot) {
        atomicOr(&present[slot / 32u], 1u << (slot % 32u));
    }
    return slot;
}

fn run(group: u32) {
    let task = tasks[p.first_task + group];
    if is_skipped(task) {
        return;
    }
    let span = task.high - task.low + 1u;
    for (var slot = thread; slot < span; slot += THREADS) {
        clear_sum(slot);
    }
    if thread < WORDS {
        atomicStore(&present[thread], 0u);
    }
    walk(task);
#if FILTERS
    for (var slot = thread; slot < span; slot += THREADS) {
        if is_present(slot) && !is_kept(task, task.low + slot, sum_at(slot)) {
            atomicAnd(&present[slot / 32u], ~(1u << (slot % 32u)));
        }
    }
    workgroupBarrier();
#end
    let marks = select(0u, atomicLoad(&present[thread % WORDS]), thread < WORDS);
    let prefix = team_prefix(countOneBits(marks));
    if thread == 0u {
        report(task, prefix.total);
    }
#if WRITES
    if thread < WORDS {
        before_word[thread] = prefix.before;
    }
    workgroupBarrier();
    for (var slot = thread; slot < span; slot += THREADS) {
        let word = atomicLoad(&present[slot / 32u]);
        let bit = 1u << (slot % 32u);
        if (word & bit) != 0u {
            let rank = before_word[slot / 32u] + countOneBits(word & (bit - 1u));
            emit(task.place + rank, task.low + slot, sums[slot]);
        }
    }
#end
}
