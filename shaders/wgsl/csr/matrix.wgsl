// A part of a CSR matrix: the offsets of some rows, and a window of its entries. Entries are counted
// from the window's start. The including shader gives the `part()` that is bound.

struct Part {
    // The index of the first row within the binding of offsets.
    lead: u32,
    rows: u32,
    // The window, among all the entries.
    first: u32,
    entries: u32,
}

@group(0) @binding(1) var<storage, read> offsets: array<vec2<u32>>;
@group(0) @binding(2) var<storage, read> columns: array<u32>;

// Where a row starts, or the window's nearer end.
fn start_of(row: u32) -> u32 {
    return clamp(offsets[part().lead + row].x, part().first, part().first + part().entries) - part().first;
}

// Whether one of the rows holds the entry.
fn holds(entry: u32) -> bool {
    return start_of(0u) <= entry && entry < start_of(part().rows);
}

fn row_of(entry: u32) -> u32 {
    var range = vec2(0u, part().rows);
    while range.x < range.y {
        let middle = (range.x + range.y) / 2u;
        range = select(vec2(range.x, middle), vec2(middle + 1u, range.y), start_of(middle + 1u) <= entry);
    }
    return range.x;
}
