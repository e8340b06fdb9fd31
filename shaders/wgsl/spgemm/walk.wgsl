// Walks a task's products with a whole workgroup. THREADS entries of A at a time, it lays their rows
// of B end to end and deals the products out evenly, UNROLL to a thread. Products of one entry never
// share a column, so entries take turns to add theirs, and no sum needs an atomic.
//
// The kernel defines `claim(task, column, adds)`, which returns the column's slot in `sums` or
// NO_SLOT. With CLIPS the task covers only part of its row, and each row of B is searched for that
// part. With PROBES a long row of B is not laid out, but searched for each `wanted` column.

#include spgemm/accumulator
#include common/team

const NO_SLOT = 0xffffffffu;

var<workgroup> ends: array<u32, THREADS>;
// From a product's number to its place in B.
var<workgroup> shifts: array<u32, THREADS>;
#if PROBES
// The row of B to search, or nothing for one that is laid out.
var<workgroup> probed: array<vec2<u32>, THREADS>;
#end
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

fn lay_out(task: Task, entry: u32) {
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
#if PROBES
    let searched = select(vec2(0u), row, (row.y - row.x) / PROBE_COST > wanted_count);
    row = select(row, vec2(0u, wanted_count), searched.y != 0u);
#end
    let prefix = team_prefix(row.y - row.x);
    var turn = thread;
#if CLIPS
    // Entries with nothing in these columns go last, so that they take no turn.
    let filled = team_prefix(u32(row.x < row.y));
    turn = select(filled.total + thread - filled.before, filled.before, row.x < row.y);
    ends[turn] = select(prefix.total, prefix.before + row.y - row.x, row.x < row.y);
#else
    ends[turn] = prefix.before + row.y - row.x;
#end
    shifts[turn] = row.x - prefix.before;
#if PROBES
    probed[turn] = searched;
#end
#if SUMS
    scales[turn] = scale;
#end
}

// A product's place in B and its column, which is NO_COLUMN if a search finds nothing.
fn locate(entry: u32, product: u32) -> vec2<u32> {
    let place = shifts[entry] + product;
#if PROBES
    var row = probed[entry];
    if row.y != 0u {
        while row.y - row.x > 1u {
            let middle = row.x + (row.y - row.x) / 2u;
            row = select(vec2(row.x, middle), vec2(middle, row.y), b_columns[middle] <= wanted[place]);
        }
        return vec2(row.x, select(NO_COLUMN, wanted[place], b_columns[row.x] == wanted[place]));
    }
#end
    return vec2(place, b_columns[place]);
}

fn entry_of(product: u32) -> u32 {
    var entry = 0u;
#for s in LOG_THREADS
    entry += select(0u, THREADS >> ($s + 1), ends[entry + (THREADS >> ($s + 1)) - 1u] <= product);
#end
    return entry;
}

// Sums only if it `adds`. If it `repeats` the last walk's task, it may keep that layout. Starts and
// ends with a barrier.
fn walk(task: Task, adds: bool, repeats: bool) {
    for (var first = task.a_start; first < task.a_end; first += THREADS) {
        if !repeats || task.a_end - task.a_start > THREADS {
            lay_out(task, first + thread);
        }
        workgroupBarrier();
        let products = ends[THREADS - 1u];
        var turn = 0u;
        for (var start = 0u; start < products; start += UNROLL * THREADS) {
#for u in UNROLL
            var entry_$u = THREADS;
            var found_$u = vec2(0u, NO_COLUMN);
            var value_$u = Real();
            if start + $u * THREADS + thread < products {
                let product = start + $u * THREADS + thread;
                entry_$u = entry_of(product);
                found_$u = locate(entry_$u, product);
                value_$u = b_value(found_$u.x);
            }
#end
#for u in UNROLL
            var slot_$u = NO_SLOT;
            var scale_$u = Real();
            if found_$u.y != NO_COLUMN {
                slot_$u = claim(task, found_$u.y, adds);
#if SUMS
                scale_$u = scales[entry_$u];
#end
            }
#end
#if SUMS
#for u in UNROLL
            if adds && start + $u * THREADS < products {
                let end = min(start + ($u + 1) * THREADS, products);
                loop {
                    let last = ends[turn] >= end;
                    if entry_$u == turn && slot_$u != NO_SLOT {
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
