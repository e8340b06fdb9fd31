// Dense rows: a workgroup takes up to SLOTS neighbouring columns, each in the slot of its own number.

#include spgemm/ordered

const MARK_WORDS = SLOTS / 32u;

fn column_of(task: Task, slot: u32) -> u32 {
    return task.low + slot;
}

fn claim(task: Task, column: u32, adds: bool) -> u32 {
    mark(column - task.low);
    return column - task.low;
}

fn run(group: u32) {
    let task = tasks[p.first_task + group];
    if is_skipped(task) {
        return;
    }
    let span = task.high - task.low + 1u;
    clear_sums(span);
    fill_marks(0u, span, 0u);
    walk(task, true, false);
    let count = drain(task, span);
    if thread == 0u {
        report(task, count);
    }
}
