// Masked rows: a workgroup takes up to SLOTS entries of the mask's row, which are its slots. For each
// entry of A it looks the shorter of that list and the row of B up in the longer, so the products that
// the mask drops from a long row of B are never read.

#include spgemm/ordered

const MARK_WORDS = SLOTS / 32u;

// The mask's columns, and then NO_COLUMN.
var<workgroup> wanted: array<u32, SLOTS>;
var<private> wanted_count: u32;

fn wanted_at(index: u32) -> u32 {
    return wanted[index];
}

fn column_of(task: Task, slot: u32) -> u32 {
    return wanted[slot];
}

fn claim(task: Task, column: u32, adds: bool) -> u32 {
    var slot = 0u;
#for s in LOG_SLOTS
    slot += select(0u, SLOTS >> ($s + 1), wanted[slot + (SLOTS >> ($s + 1))] <= column);
#end
    if wanted[slot] != column {
        return NO_SLOT;
    }
    mark(slot);
    return slot;
}

fn run(group: u32) {
    var task = tasks[p.first_task + group];
    if is_skipped(task) {
        return;
    }
    wanted_count = task.high - task.low + 1u;
    for (var slot = thread; slot < SLOTS; slot += THREADS) {
        wanted[slot] = select(NO_COLUMN, mask_columns[task.low + min(slot, wanted_count - 1u)], slot < wanted_count);
    }
    task.low = mask_columns[task.low];
    task.high = mask_columns[task.high];
    clear_sums(wanted_count);
    fill_marks(0u, wanted_count, 0u);
    walk(task, true, false);
    let count = drain(task, wanted_count);
    if thread == 0u {
        report(task, count);
    }
}
