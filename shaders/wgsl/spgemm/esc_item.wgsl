// One product, in a list of them that ESC expands, sorts and compresses. Every step has a thread for
// each item and little for it to do, so no row is too long for ESC.

struct Item {
    column: u32,
    row: u32,
    value: Real,
}

fn key(item: Item) -> vec2<u32> {
    return vec2(item.column, item.row);
}
