// What the accumulators share. Without SUMS they find only the structure. All of them add a column's
// products in the order of A's entries, so the bits depend on neither the bin nor the schedule.

#include spgemm/result
#include spgemm/operands
#include spgemm/task

struct Params {
    groups: u32,
    first_task: u32,
    tasks: u32,
    // Tasks outside these rows are skipped.
    first_row: u32,
    rows: u32,
    @align(16) sink: Sink,
}

@group(0) @binding(1) var<storage, read> tasks: array<Task>;

fn is_skipped(task: Task) -> bool {
#if WRITES
    // A task has no more entries than columns, so most of those for other windows need not run.
    let early = task.place < p.sink.window_start && p.sink.window_start - task.place > task.high - task.low;
    if early || task.place >= p.sink.window_start + p.sink.window_len {
        return true;
    }
#end
    return task.a_start == task.a_end || task.row - p.first_row >= p.rows;
}

fn is_kept(task: Task, column: u32, value: Real) -> bool {
    return value_is_kept(value) && place_is_kept(task.row, column);
}

#if WRITES
fn report(task: Task, count: u32) {}
#else
@group(0) @binding(7) var<storage, read_write> counts: array<u32>;

fn report(task: Task, count: u32) {
    counts[task.place] = count;
}
#end
