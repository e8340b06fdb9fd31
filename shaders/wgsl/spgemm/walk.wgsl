// Walks a task's products with a whole workgroup. It lays out THREADS entries of A at a time and deals
// their products out evenly, UNROLL to a thread. Products of one entry never share a column, so entries
// take turns to add theirs, and no sum needs an atomic.
//
// The kernel defines `claim(task, column, adds)`, which returns the column's slot in `sums` or NO_SLOT.

#include spgemm/accumulator
#include spgemm/layout

const NO_SLOT = 0xffffffffu;

#if SUMS
var<workgroup> sums: array<Real, SLOTS>;
#end

fn clear_sum(slot: u32) {
#if SUMS
    sums[slot] = EMPTY_SUM;
#end
}

fn sum_at(slot: u32) -> Real {
#if SUMS
    return sums[slot];
#else
    return Real();
#end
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
                        sums[slot_$u] = multiply_add(scale_$u, value_$u, sums[slot_$u]);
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
