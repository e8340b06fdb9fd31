// One product, in a list of them that ESC expands, sorts and compresses. Every step has a thread for
// each item and little for it to do, so no row is too long for ESC. A transpose sorts INDICES.

struct Item {
    column: u32,
    row: u32,
#if INDICES
    value: u32,
#else
    value: Real,
#end
}

fn key(item: Item) -> vec2<u32> {
    return vec2(item.column, item.row);
}

// The first of the sorted `items` in the same row as this one.
fn row_start(index: u32) -> u32 {
    var low = 0u;
    var high = index;
    while low < high {
        let middle = (low + high) / 2u;
        if items[middle].row < items[index].row { low = middle + 1u; } else { high = middle; }
    }
    return low;
}
