// Lays the rows of B for THREADS entries of A end to end, so that each product has a number.
//
// With CLIPS the task covers only part of its row, and each row of B is searched for that part. With
// PROBES the kernel defines `wanted_count` and `wanted_at(index)`, the columns of its mask. A much
// longer row of B is then not laid out, but searched for each of them.

#include common/team

const PROBE_COST = 4u;

var<workgroup> ends: array<u32, THREADS>;
// From a product's number to its place in B.
var<workgroup> shifts: array<u32, THREADS>;
#if PROBES
// The row of B to search, or nothing for one that is laid out.
var<workgroup> probed: array<vec2<u32>, THREADS>;
#end
#if SUMS
var<workgroup> scales: array<Real, THREADS>;
#end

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
        let column = wanted_at(place);
        while row.y - row.x > 1u {
            let middle = row.x + (row.y - row.x) / 2u;
            row = select(vec2(row.x, middle), vec2(middle, row.y), b_columns[middle] <= column);
        }
        return vec2(row.x, select(NO_COLUMN, column, b_columns[row.x] == column));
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
