// The entry-wise CSR calls, one of DIAGONAL, SCALE, SUM and STACK. A thread takes one element and
// finds its place by binary search, so rows of any length cost the same.

#include common/entry
#include common/element
#include common/store
#include csr/matrix

struct Params {
    groups: u32,
    // The pattern in which a thread's element lies.
    lead: u32,
    rows: u32,
    first: u32,
    entries: u32,
    // The index of its first row in the whole matrix.
    first_row: u32,
    // The window of the matrix whose entries are looked up.
    term_first: u32,
    term_entries: u32,
    // The vector that has an element for each row.
    vector: vec4<u32>,
    scale: vec2<u32>,
    // Whether this is the first of the dispatches that visit an element, and the last.
    is_first: u32,
    is_last: u32,
}

fn part() -> Part { return Part(p.lead, p.rows, p.first, p.entries); }

@group(0) @binding(3) var<storage, read> values: array<RawWord>;
@group(0) @binding(4) var<storage, read> term_offsets: array<vec2<u32>>;
@group(0) @binding(5) var<storage, read> term_columns: array<u32>;

const ABSENT = 0xffffffffu;

fn find(row: u32, column: u32) -> u32 {
    let whole = vec2(term_offsets[p.lead + row].x, term_offsets[p.lead + row + 1u].x);
    var range = clamp(whole, vec2(p.term_first), vec2(p.term_first + p.term_entries)) - p.term_first;
    while range.x < range.y {
        let middle = (range.x + range.y) / 2u;
        let found = term_columns[middle];
        if found == column {
            return middle;
        }
        range = select(vec2(range.x, middle), vec2(middle + 1u, range.y), found < column);
    }
    return ABSENT;
}

fn value_bits(entry: u32) -> vec2<u32> {
    return bits_of(values[entry / PER_WORD], entry);
}

#if DIAGONAL
fn visit(row: u32) {
    if row >= p.rows {
        return;
    }
    let entry = find(row, p.first_row + row);
    if entry != ABSENT {
        store_bits(index_of(p.vector, 0u, row, 0u), value_bits(entry));
    } else if p.is_first != 0u {
        store_bits(index_of(p.vector, 0u, row, 0u), vec2(0u));
    }
}
#elif SCALE
@group(0) @binding(6) var<storage, read> factors: array<Word>;

fn visit(entry: u32) {
    if !holds(entry) {
        return;
    }
    let index = index_of(p.vector, 0u, row_of(entry), 0u);
    let factor = element_of(factors[index / PER_WORD], index);
#if DIVIDE
    store(entry, from_bits(value_bits(entry)) / factor);
#else
    store(entry, from_bits(value_bits(entry)) * factor);
#end
}
#elif SUM
// Each dispatch adds one window of one term.
@group(0) @binding(6) var<storage, read_write> sums: array<Real>;

fn visit(entry: u32) {
    if !holds(entry) {
        return;
    }
    var sum = Real();
    if p.is_first == 0u {
        sum = sums[entry];
    }
    let found = find(row_of(entry), columns[entry]);
    if found != ABSENT {
        sum = fma(real_from_bits(p.scale), from_bits(value_bits(found)), sum);
    }
    if p.is_last != 0u {
        store(entry, sum);
    } else {
        sums[entry] = sum;
    }
}
#else
// The union of two patterns is that of [I I] times the one stacked on the other. This writes [I I],
// and the offsets of the lower pattern, which `term_entries` of the upper one come before.
@group(0) @binding(6) var<storage, read_write> stacked_offsets: array<vec2<u32>>;
@group(0) @binding(7) var<storage, read_write> pair_offsets: array<vec2<u32>>;
@group(0) @binding(9) var<storage, read_write> pair_columns: array<vec2<u32>>;

fn visit(index: u32) {
    if index < p.rows {
        let row = p.first_row + index;
        let upper_rows = p.term_first;
        stacked_offsets[p.lead + index] = vec2(p.term_entries + offsets[index].x, 0u);
        pair_offsets[index] = vec2(2u * row, 0u);
        pair_columns[index] = vec2(row, upper_rows + row);
    }
}
#end

fn run(group: u32) {
    visit(group * THREADS + thread);
}
