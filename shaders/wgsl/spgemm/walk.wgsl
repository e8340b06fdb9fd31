// Walks a task's products with a whole workgroup. THREADS entries of A at a time, it lays their rows
// of B end to end and deals the products out evenly, UNROLL to a thread. Products of one entry never
// share a column, so entries take turns to add theirs, and no sum needs an atomic.
//
// The kernel defines `claim(task, column)`, which returns the column's slot in `sums`. With CLIPS the
// task covers only part of its row, and each row of B is searched for that part.

#include spgemm/accumulator
#include common/team

var<workgroup> ends: array<u32, THREADS>;
// From a product's number to its place in B.
var<workgroup> shifts: array<u32, THREADS>;
#if SUMS
var<workgroup> scales: array<Real, THREADS>;
var<workgroup> sums: array<Real, SLOTS>;
#end

fn clear_sum(slot: u32) {
#if SUMS
    sums[slot] = Real();
#end
}

fn sum_at(slot: u32) -> Real {
#if SUMS
    return sums[slot];
#else
    return Real();
#end
}

// The entries of a row of B that lie in the task's columns. Both searches advance together.
fn clip(task: Task, row: vec2<u32>) -> vec2<u32> {
    var low = row.xx;
    var high = row.yy;
    while any(low < high) {
        let middle = min(low + (high - low) / 2u, row.yy - 1u);
        let before = vec2(b_columns[middle.x] < task.low, b_columns[middle.y] <= task.high);
        let open = low < high;
        low = select(low, middle + 1u, before & open);
        high = select(high, middle, !before & open);
    }
    return low;
}

// Returns the number of products.
fn lay_out(task: Task, entry: u32) -> u32 {
    var row = vec2(0u);
    var scale = Real();
    if entry < task.a_end {
        let inner = a_columns[entry];
        scale = a_value(entry);
        row = vec2(b_offsets[inner].x, b_offsets[inner + 1u].x);
#if CLIPS
        row = clip(task, row);
#end
    }
    let prefix = team_prefix(row.y - row.x);
    ends[thread] = prefix.before + row.y - row.x;
    shifts[thread] = row.x - prefix.before;
#if SUMS
    scales[thread] = scale;
#end
    workgroupBarrier();
    return prefix.total;
}

fn entry_of(product: u32) -> u32 {
    var entry = 0u;
#for s in LOG_THREADS
    entry += select(0u, THREADS >> ($s + 1), ends[entry + (THREADS >> ($s + 1)) - 1u] <= product);
#end
    return entry;
}

// Starts with a barrier, unless the task has no entries, and ends with one.
fn walk(task: Task) {
    for (var first = task.a_start; first < task.a_end; first += THREADS) {
        let products = lay_out(task, first + thread);
        var turn = 0u;
        for (var start = 0u; start < products; start += UNROLL * THREADS) {
#for u in UNROLL
            var entry_$u = THREADS;
            var column_$u = 0u;
            var value_$u = Real();
            if start + $u * THREADS + thread < products {
                let product = start + $u * THREADS + thread;
                entry_$u = entry_of(product);
                column_$u = b_columns[shifts[entry_$u] + product];
                value_$u = b_value(shifts[entry_$u] + product);
            }
#end
#for u in UNROLL
            var slot_$u = 0u;
            var scale_$u = Real();
            if entry_$u < THREADS {
                slot_$u = claim(task, column_$u);
#if SUMS
                scale_$u = scales[entry_$u];
#end
            }
#end
#if SUMS
#for u in UNROLL
            if start + $u * THREADS < products {
                let end = min(start + ($u + 1) * THREADS, products);
                loop {
                    let last = ends[turn] >= end;
                    if entry_$u == turn {
                        sums[slot_$u] = fma(scale_$u, value_$u, sums[slot_$u]);
                    }
                    workgroupBarrier();
                    if last {
                        break;
                    }
                    turn++;
                }
            }
#end
#end
        }
    }
    workgroupBarrier();
}
