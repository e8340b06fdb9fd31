// Finds each row's products and span of columns, and from them its bin. A workgroup takes
// `p.block` rows and spreads their entries over its threads, so a long row holds none of them up.

#include common/entry
#include spgemm/bins

struct Params {
    groups: u32,
    rows: u32,
    block: u32,
    first_row: u32,
    // 0 leaves the choice open, 1 is ESC and 2 is hash.
    algorithm: u32,
    // What one workgroup may be given. Longer rows are not measured: they are giants, or go to ESC.
    most_entries: u32,
    most_products: u32,
    // The windows of one row, which a single thread lists.
    most_windows: u32,
    first_mask_row: u32,
    // A row with more entries than this is a giant too, if its tasks would cost more than that.
    heavy_entries: u32,
    heavy_cost: u32,
    // The columns of B, and the most slots that a giant can have.
    columns: u32,
    most_slots: u32,
}

@group(0) @binding(3) var<storage, read> a_offsets: array<vec2<u32>>;
@group(0) @binding(4) var<storage, read> a_columns: array<u32>;
@group(0) @binding(5) var<storage, read> b_offsets: array<vec2<u32>>;
@group(0) @binding(6) var<storage, read> b_columns: array<u32>;
#if MASKED
@group(0) @binding(9) var<storage, read> mask_offsets: array<vec2<u32>>;
#end

// Longer rows of B count as this long, so that no sum wraps.
const LONGEST = 1u << 16u;

var<workgroup> starts: array<u32, THREADS + 1u>;
var<workgroup> products: array<atomic<u32>, THREADS>;
var<workgroup> lows: array<atomic<u32>, THREADS>;
var<workgroup> highs: array<atomic<u32>, THREADS>;

fn visit(row: u32, entry: u32) {
    let inner = a_columns[entry];
    let start = b_offsets[inner].x;
    let end = b_offsets[inner + 1u].x;
    if start == end {
        return;
    }
    atomicAdd(&products[row], min(end - start, LONGEST));
    atomicMin(&lows[row], b_columns[start]);
    atomicMax(&highs[row], b_columns[end - 1u]);
}

// The narrow and the wide bin would have `slots`: one for each column, or for each entry of a mask.
fn choose_bin(entries: u32, work: u32, span: u32, slots: u32) -> u32 {
    let open = p.algorithm == 0u;
    if work == 0u {
        return NO_BIN;
    }
    // Threads that merge far-flung rows of B evict each other's from the cache.
    if open && entries <= MERGE_WAYS && work <= select(MERGE_PRODUCTS, MERGE_PRODUCTS / 2u, span > 1u << 17u) {
        return MERGE_BIN;
    }
    let bound = min(work, span);
    if min(work, entries * min(slots, WIDE_WINDOW)) > p.most_products {
        return ESC_BIN;
    }
    let dense = open && work * 4u >= slots;
    if slots <= NARROW_WINDOW && (dense || bound > LARGEST_LOAD) {
        return NARROW_BIN;
    }
    // Each window searches every entry's row of B, and has a fixed cost besides.
    let windows = (slots - 1u) / WIDE_WINDOW + 1u;
    let affordable = windows <= 16u || (windows <= p.most_windows && windows * (64u + entries) / 2u <= work);
    if affordable && (bound > LARGEST_LOAD || (dense && (MASKED == 1u || work > 16u * NARROW_WINDOW))) {
        return WIDE_BIN;
    }
    return select(hash_bin(bound), ESC_BIN, work > p.most_products);
}

fn run(group: u32) {
    let first = group * p.block;
    let count = min(p.block, p.rows - first);
    starts[thread + 1u] = a_offsets[p.first_row + first + min(thread + 1u, count)].x;
    if thread == 0u {
        starts[0] = a_offsets[p.first_row + first].x;
    }
    atomicStore(&products[thread], 0u);
    atomicStore(&lows[thread], 0xffffffffu);
    atomicStore(&highs[thread], 0u);
    workgroupBarrier();
    for (var entry = starts[0] + thread; entry < starts[THREADS] && p.algorithm != 1u; entry += THREADS) {
        var row = 0u;
#for s in 128 64 32 16 8 4 2 1
        row += select(0u, $s, starts[row + $s] <= entry);
#end
        if starts[row + 1u] - starts[row] <= p.most_entries {
            visit(row, entry);
        } else {
            entry += (starts[row + 1u] - 1u - entry) / THREADS * THREADS;
        }
    }
    workgroupBarrier();

    var row = Row();
    row.a_start = starts[thread];
    row.a_end = starts[thread + 1u];
    row.low = atomicLoad(&lows[thread]);
    row.high = atomicLoad(&highs[thread]);
    let entries = row.a_end - row.a_start;
    let span = row.high - row.low + 1u;
    var slots = vec2(row.low, row.high + 1u);
    var giant_slots = vec2(0u, p.columns);
#if MASKED
    let mask_row = p.first_mask_row + first + min(thread, count - 1u);
    slots = vec2(mask_offsets[mask_row].x, mask_offsets[mask_row + 1u].x);
    giant_slots = slots;
#end
    let work = atomicLoad(&products[thread]);
    if slots.x == slots.y {
        row.bin = NO_BIN;
    } else if entries > p.most_entries {
        row.bin = ESC_BIN;
    } else {
        row.bin = choose_bin(entries, work, span, slots.y - slots.x);
        if row.bin == NARROW_BIN || row.bin == WIDE_BIN {
            row.low = slots.x;
            row.high = slots.y - 1u;
        }
        row.cost = work / task_count(row) + entries;
    }
    let heavy = entries > p.most_entries || (entries > p.heavy_entries && row.cost > p.heavy_cost);
    let dense = MASKED == 1u || p.columns / SLOTS_PER_PRODUCT <= max(work, entries);
    if heavy && dense && giant_slots.y - giant_slots.x - 1u < p.most_slots {
        let task = Task(row.a_start, row.a_end, giant_slots.x, giant_slots.y - 1u, 0u, first + thread);
        summary.giants[atomicAdd(&summary.giant_count, 1u)] = task;
        row.bin = NO_BIN;
    }
    row.first_window = enrol(row);
    if thread < count {
        rows[first + thread] = row;
    }
}
