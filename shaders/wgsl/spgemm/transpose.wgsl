// The steps of a transpose, for one range of columns. COUNT and a prefix sum give each column a
// cursor, which OFFSETS writes out. Then a batch of entries at a time is loaded as items (LOAD),
// sorted, and written at the cursors (PLACE), and the last step moves the cursors on.

#include common/entry
#include common/element
#include spgemm/esc_item

struct Params {
    groups: u32,
    count: u32,
    first_column: u32,
    columns: u32,
    // The entries in earlier ranges of columns, and those before this batch.
    base: u32,
    first_entry: u32,
    // The bound window of the source's offsets, or of the result's entries.
    window_start: u32,
    window_len: u32,
}

@group(0) @binding(1) var<storage, read_write> cursors: array<atomic<u32>>;
@group(0) @binding(2) var<storage, read> columns: array<u32>;
@group(0) @binding(3) var<storage, read> offsets: array<vec2<u32>>;
@group(0) @binding(4) var<storage, read_write> items: array<Item>;
@group(0) @binding(5) var<storage, read_write> out_offsets: array<vec2<u32>>;
@group(0) @binding(6) var<storage, read_write> out_columns: array<u32>;
@group(0) @binding(7) var<storage, read_write> out_sources: array<vec2<u32>>;

#if COUNT
fn visit(id: u32) {
    if columns[id] - p.first_column < p.columns {
        atomicAdd(&cursors[columns[id] - p.first_column], 1u);
    }
}
#elif OFFSETS
fn visit(id: u32) {
    out_offsets[id] = vec2(p.base + atomicLoad(&cursors[id]), 0u);
}
#elif LOAD
fn visit(id: u32) {
    let entry = p.first_entry + id;
    if entry < offsets[0].x || entry >= offsets[p.window_len].x {
        return;
    }
    var low = 0u;
    var high = p.window_len;
    while high - low > 1u {
        let middle = (low + high) / 2u;
        if offsets[middle].x <= entry { low = middle; } else { high = middle; }
    }
    items[id] = Item(p.window_start + low, columns[id] - p.first_column, entry);
}
#elif PLACE
fn visit(id: u32) {
    let item = items[id];
    if item.row >= p.columns {
        return;
    }
    let index = p.base + atomicLoad(&cursors[item.row]) + id - row_start(id) - p.window_start;
    if index < p.window_len {
        out_columns[index] = item.column;
        out_sources[index] = vec2(item.value, 0u);
    }
}
#else
fn visit(id: u32) {
    if items[id].row < p.columns {
        atomicAdd(&cursors[items[id].row], 1u);
    }
}
#end

fn run(group: u32) {
    if group * THREADS + thread < p.count {
        visit(group * THREADS + thread);
    }
}
