// Counts or writes the slots of giant rows that the filters keep. A workgroup takes one window.

#include spgemm/giant
#include common/team

@group(0) @binding(2) var<storage, read> slots: array<u32>;
@group(0) @binding(3) var<storage, read_write> window_counts: array<u32>;
// Each row's count, or with WRITES its offset in the panel.
@group(0) @binding(4) var<storage, read_write> counts: array<atomic<u32>>;

fn sum_at(slot: u32) -> Real {
#if SUMS
    let first = slot * SLOT_WORDS;
    return from_fixed_point(Sum(slots[first + 1u], slots[first + 2u], slots[first + SUM_WORDS]), slots[first]);
#else
    return Real();
#end
}

fn run(group: u32) {
    let window = giants[p.first_giant].first_window + group;
    let giant = owner_of_window(window);
    var kept = 0u;
#for i in PER_THREAD
    let slot_$i = group * WINDOW + thread * PER_THREAD + $i;
    var column_$i = NO_COLUMN;
    var value_$i = Real();
    if slots[slot_$i * SLOT_WORDS] != 0u {
        var column = (window - giant.first_window) * WINDOW + slot_$i % WINDOW;
#if MASKED
        column = mask_columns[giant.task.low + column];
#end
        value_$i = sum_at(slot_$i);
        if value_is_kept(value_$i) && place_is_kept(giant.task.row, column) {
            column_$i = column;
            kept++;
        }
    }
#end
    let prefix = team_prefix(kept);
#if WRITES
    var earlier = 0u;
    for (var other = giant.first_window + thread; other < window; other += THREADS) {
        earlier += window_counts[other];
    }
    var place = p.base + atomicLoad(&counts[giant.task.row]) + team_prefix(earlier).total + prefix.before;
#for i in PER_THREAD
    if column_$i != NO_COLUMN {
        emit(place, column_$i, value_$i);
        place++;
    }
#end
#else
    if thread == 0u {
        window_counts[window] = prefix.total;
        atomicAdd(&counts[giant.task.row], prefix.total);
    }
#end
}
