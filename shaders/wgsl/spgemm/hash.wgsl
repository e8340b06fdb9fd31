// Middle rows: a workgroup sums one row in a table of SLOTS columns with linear probing. To order the
// result, columns are dealt into one bucket for each thread by value, and ranked within their bucket.
//
// With MAY_OVERFLOW the row is not known to fit. If it does not, it is reported and left for ESC.

#include spgemm/walk

const LOAD = SLOTS / 4u * 3u;

var<workgroup> keys: array<atomic<u32>, SLOTS>;
var<workgroup> filled: atomic<u32>;
var<private> claimed: u32;

fn home(column: u32) -> u32 {
    return (column * 0x9e3779b1u) >> (32u - countTrailingZeros(SLOTS));
}

fn claim(task: Task, column: u32, adds: bool) -> u32 {
    var slot = home(column);
#if MAY_OVERFLOW
    // Threads that pass this test together fit in the last quarter of the table.
    if atomicLoad(&filled) > LOAD {
        return slot;
    }
#end
    for (var probes = 0u; probes < SLOTS;) {
        let found = atomicCompareExchangeWeak(&keys[slot], NO_COLUMN, column);
        if found.exchanged {
            claimed++;
#if MAY_OVERFLOW
            atomicAdd(&filled, 1u);
#end
        }
        if found.exchanged || found.old_value == column {
            break;
        }
        let taken = u32(found.old_value != NO_COLUMN);
        slot = (slot + taken) % SLOTS;
        probes += taken;
    }
    return slot;
}

fn kept_column(task: Task, slot: u32) -> u32 {
    let column = atomicLoad(&keys[slot]);
    return select(NO_COLUMN, column, column != NO_COLUMN && is_kept(task, column, sum_at(slot)));
}

#if WRITES
var<workgroup> bucket_ends: array<atomic<u32>, THREADS>;
var<workgroup> dealt: array<u32, LOAD>;

fn slot_of(column: u32) -> u32 {
    var slot = home(column);
    for (var probes = 0u; probes < SLOTS && atomicLoad(&keys[slot]) != column; probes++) {
        slot = (slot + 1u) % SLOTS;
    }
    return slot;
}

fn write_in_order(task: Task) {
    let shift = 32u - countLeadingZeros((task.high - task.low) / THREADS);
    for (var slot = thread; slot < SLOTS; slot += THREADS) {
        let column = kept_column(task, slot);
        if column != NO_COLUMN {
            atomicAdd(&bucket_ends[(column - task.low) >> shift], 1u);
        }
    }
    workgroupBarrier();
    let prefix = team_prefix(atomicLoad(&bucket_ends[thread]));
    atomicStore(&bucket_ends[thread], prefix.before);
    workgroupBarrier();
    for (var slot = thread; slot < SLOTS; slot += THREADS) {
        let column = kept_column(task, slot);
        if column != NO_COLUMN {
            dealt[atomicAdd(&bucket_ends[(column - task.low) >> shift], 1u)] = column;
        }
    }
    workgroupBarrier();
    for (var index = thread; index < prefix.total; index += THREADS) {
        let column = dealt[index];
        let bucket = (column - task.low) >> shift;
        let start = select(0u, atomicLoad(&bucket_ends[max(bucket, 1u) - 1u]), bucket > 0u);
        let end = atomicLoad(&bucket_ends[bucket]);
        var rank = start;
        for (var other = start; other < end; other++) {
            rank += u32(dealt[other] < column);
        }
        emit(task.place + rank, column, sums[slot_of(column)]);
    }
}
#end

fn run(group: u32) {
    let task = tasks[p.first_task + group];
    if is_skipped(task) {
        return;
    }
    for (var slot = thread; slot < SLOTS; slot += THREADS) {
        atomicStore(&keys[slot], NO_COLUMN);
        clear_sum(slot);
    }
    if thread == 0u {
        atomicStore(&filled, 0u);
    }
#if WRITES
    atomicStore(&bucket_ends[thread], 0u);
    walk(task, true, false);
    write_in_order(task);
#else
    walk(task, true, false);
#if FILTERS
    claimed = 0u;
    for (var slot = thread; slot < SLOTS; slot += THREADS) {
        claimed += u32(kept_column(task, slot) != NO_COLUMN);
    }
#end
    let count = team_prefix(claimed).total;
    if thread == 0u {
        report(task, select(count, 0xffffffffu, atomicLoad(&filled) > LOAD));
    }
#end
}
