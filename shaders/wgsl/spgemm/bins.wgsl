// How rows are sorted into bins, one for each accumulator. The host has the same list.

#include spgemm/task

// Empty rows have no bin. Nor have giant ones, which the summary lists.
const NO_BIN = 0u;
const ESC_BIN = 1u;
const MERGE_BIN = 2u;
const NARROW_BIN = 3u;
const WIDE_BIN = 4u;
// Then the hash tables, each twice the size of the one before.
const HASH_BIN = 5u;

// The count of a row that outgrew the largest table.
const OVERFLOWED = 0xffffffffu;

// What is known of a row before its product is.
struct Row {
    a_start: u32,
    a_end: u32,
    // The least and greatest column of the product. With a mask, the narrow and the wide bin have the
    // first and last of its entries instead.
    low: u32,
    high: u32,
    // An estimate of the work in each of its tasks.
    cost: u32,
    bin: u32,
    // In the wide bin a row is one task for each window, and these have counts of their own.
    first_window: u32,
}

struct Summary {
    tasks: array<atomic<u32>, BINS>,
    most_cost: array<atomic<u32>, BINS>,
    // How many tasks of each bin have a place in the list.
    listed: array<atomic<u32>, BINS>,
    // Where the wide bin's count would wrap, this does not.
    windows: atomic<u32>,
    // The low and the high word of the number of entries.
    entries: array<atomic<u32>, 2>,
    // The same of all the costs, in units of COST_UNIT and rounded down for each row.
    cost: array<atomic<u32>, 2>,
    giant_count: atomic<u32>,
    giants: array<Task>,
}

fn task_count(row: Row) -> u32 {
    return select(1u, (row.high - row.low) / WIDE_WINDOW + 1u, row.bin == WIDE_BIN);
}

const LARGEST_LOAD = (SMALLEST_TABLE << (TABLES - 1u)) / 4u * 3u;

// The smallest table that holds `entries` at three quarters full, or else the largest.
fn hash_bin(entries: u32) -> u32 {
    let multiple = (min(entries, LARGEST_LOAD) - 1u) / (SMALLEST_TABLE / 4u * 3u);
    return HASH_BIN + 32u - countLeadingZeros(multiple);
}

var<workgroup> bin_tasks: array<atomic<u32>, BINS>;
var<workgroup> bin_cost: array<atomic<u32>, BINS>;
var<workgroup> group_cost: atomic<u32>;
var<workgroup> bin_starts: array<u32, BINS>;

// Adds each thread's row to the summary's `tasks`, or with LISTING to its `listed`, and returns the
// number of tasks in its bin before it. Every thread must call it.
fn enrol(row: Row) -> u32 {
    if thread < BINS {
        atomicStore(&bin_tasks[thread], 0u);
        atomicStore(&bin_cost[thread], 0u);
        atomicStore(&group_cost, 0u);
    }
    workgroupBarrier();
    var before = 0u;
    if row.bin != NO_BIN {
        before = atomicAdd(&bin_tasks[row.bin], task_count(row));
        if row.cost * task_count(row) >= COST_UNIT {
            atomicAdd(&group_cost, row.cost * task_count(row) / COST_UNIT);
        }
        if row.cost > atomicLoad(&bin_cost[row.bin]) {
            atomicMax(&bin_cost[row.bin], row.cost);
        }
    }
    workgroupBarrier();
    let added = atomicLoad(&bin_tasks[thread % BINS]);
    if thread < BINS && added != 0u {
#if LISTING
        bin_starts[thread] = atomicAdd(&summary.listed[thread], added);
#else
        bin_starts[thread] = atomicAdd(&summary.tasks[thread], added);
        atomicMax(&summary.most_cost[thread], atomicLoad(&bin_cost[thread]));
        if thread == WIDE_BIN {
            atomicMax(&summary.windows, bin_starts[thread] + added);
        }
#end
    }
#if LISTING
#else
    let cost = atomicLoad(&group_cost);
    if thread == 0u && cost != 0u && atomicAdd(&summary.cost[0], cost) > ~cost {
        atomicAdd(&summary.cost[1], 1u);
    }
#end
    workgroupBarrier();
    return bin_starts[row.bin] + before;
}

@group(0) @binding(1) var<storage, read_write> summary: Summary;
@group(0) @binding(2) var<storage, read_write> rows: array<Row>;
