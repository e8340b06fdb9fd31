// Compresses sorted products into entries of the result, in three steps.
//
// ADD is one level of a tree of FAN_IN: it leaves each column's sum in the first of its items.
// MARK flags the items that stay, and a prefix sum turns the flags into places. The last step counts
// or writes the finished rows, and moves the open one to the front of the next batch.

#include spgemm/result
#include spgemm/esc_item

struct Params {
    groups: u32,
    count: u32,
    // The distance between the items that this level adds.
    stride: u32,
    // The row that has products in the next batch too.
    open_row: u32,
    // The columns wanted, and the row's entries before them. A row too long to carry goes in parts.
    low: u32,
    high: u32,
    placed: u32,
    base: u32,
    sink: Sink,
}

@group(0) @binding(1) var<storage, read_write> items: array<Item>;
@group(0) @binding(2) var<storage, read_write> places: array<u32>;

fn is_first(index: u32) -> bool {
    return index == 0u || any(key(items[index - 1u]) != key(items[index]));
}

#if ADD
fn visit(index: u32) {
    let block = FAN_IN * p.stride;
    if index >= p.count || (index % block != 0u && !is_first(index)) {
        return;
    }
    var item = items[index];
    let end = min(index - index % block + block, p.count);
    for (var next = index - index % p.stride + p.stride; next < end; next += p.stride) {
        if any(key(items[next]) != key(item)) {
            break;
        }
        item.value = add(item.value, items[next].value);
    }
    items[index].value = item.value;
}
#elif MARK
fn visit(index: u32) {
    var stays = false;
    if index < p.count && is_first(index) {
        let item = items[index];
        let wanted = item.column >= p.low && item.column <= p.high;
        stays = wanted && place_is_kept(item.row, item.column)
            && (item.row == p.open_row || value_is_kept(item.value));
    }
    // A mask is searched one window at a time.
    places[index] = u32(stays || (p.sink.mask_start != 0u && places[index] != 0u));
}
#else
// With WRITES these are the rows' offsets in the panel.
@group(0) @binding(3) var<storage, read_write> counts: array<u32>;
@group(0) @binding(4) var<storage, read_write> carried: array<Item>;
// The number of entries in the batch's last row.
@group(0) @binding(5) var<storage, read_write> last_count: u32;

fn visit(index: u32) {
    if index >= p.count {
        return;
    }
    let item = items[index];
    let stays = places[index + 1u] != places[index];
    let ends_row = index + 1u == p.count || items[index + 1u].row != item.row;
    if !stays && !ends_row {
        return;
    }
    let rank = places[index] - places[row_start(index)];
    if index + 1u == p.count {
        last_count = rank + u32(stays);
    }
    if item.row == p.open_row {
        if stays { carried[rank] = item; }
        return;
    }
#if WRITES
    if stays { emit(p.base + counts[item.row] + p.placed + rank, item.column, item.value); }
#else
    if ends_row { counts[item.row] = p.placed + rank + u32(stays); }
#end
}
#end

fn run(group: u32) {
    if group * THREADS + thread <= p.count {
        visit(group * THREADS + thread);
    }
}
