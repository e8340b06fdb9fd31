// Expands 2:4 weights under any strides. A thread stores one element.

#include common/entry
#include common/element
#include common/store
#include sparse24/storage

struct Params {
    groups: u32,
    rows: u32,
    columns: u32,
    // The columns of the first block that lie before this dispatch.
    lead: u32,
    packed: vec4<u32>,
    out: vec4<u32>,
}

@group(0) @binding(1) var<storage, read> packed_rows: array<vec4<u32>>;

fn run(group: u32) {
    let row = (group * THREADS + thread) / p.columns;
    let column = (group * THREADS + thread) % p.columns;
    if row >= p.rows {
        return;
    }
    let start = index_of(p.packed, 0u, row, 0u);
    let k = p.lead + column;
    let unit = k / (2u * CHUNK);
    let place = mask_place(unit / WORD_UNITS);
    let masks = unit_masks(packed_rows[start + place.x][place.y], unit);
    let dense = expand(packed_rows[start + unit_chunk(unit)], masks);
    let chunk = select(dense[0], dense[1], k / CHUNK % 2u == 1u);
    store_bits(index_of(p.out, 0u, row, column), chunk_bits(chunk, k % CHUNK));
}
