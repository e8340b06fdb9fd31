// Lists the tasks, bin after bin. A thread takes one row. Before counting, a task's place is where
// its count goes. With PLACING it is where its entries go, and OFFSETS writes the result's too.

#include common/entry
#include spgemm/bins

struct Params {
    groups: u32,
    rows: u32,
    // The entries of earlier panels.
    base: u32,
    first_row: u32,
    // Where each of the BINS starts in the list.
    starts_0: vec4<u32>,
    starts_1: vec4<u32>,
    starts_2: vec4<u32>,
}

@group(0) @binding(3) var<storage, read_write> tasks: array<Task>;
#if PLACING
// Each row's is now the sum of those before it.
@group(0) @binding(4) var<storage, read> counts: array<u32>;
@group(0) @binding(5) var<storage, read_write> offsets: array<vec2<u32>>;
#end

fn run(group: u32) {
    let index = group * THREADS + thread;
    var row = Row();
    if index < p.rows {
        row = rows[index];
    }
    let starts = array(p.starts_0, p.starts_1, p.starts_2);
    let first = starts[row.bin / 4u][row.bin % 4u] + enrol(row);
    var task = Task(row.a_start, row.a_end, row.low, row.high, index, index);
#if PLACING
    if index <= p.rows {
        task.place = p.base + counts[index];
#if OFFSETS
        offsets[p.first_row + index] = vec2(task.place, 0u);
#end
    }
#end
    if row.bin == WIDE_BIN {
        for (var window = 0u; window < task_count(row); window++) {
            let counted = p.rows + 1u + row.first_window + window;
            task.low = row.low + window * WIDE_WINDOW;
            task.high = task.low + min(row.high - task.low, WIDE_WINDOW - 1u);
#if PLACING
            task.a_end = select(row.a_end, row.a_start, counts[counted] == 0u);
            tasks[first + window] = task;
            task.place += counts[counted];
#else
            task.place = counted;
            tasks[first + window] = task;
#end
        }
    } else if row.bin != NO_BIN {
        tasks[first] = task;
    }
}
