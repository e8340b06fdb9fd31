// Finds the first group with over two non-zeros. A thread takes one group.

#include common/entry
#include common/element

struct Params {
    groups: u32,
    rows: u32,
    columns: u32,
    dense: vec4<u32>,
}

@group(0) @binding(1) var<storage, read> dense: array<RawWord>;
// The complement of the group's index, so that a cleared word means none.
@group(0) @binding(2) var<storage, read_write> first: atomic<u32>;

fn run(group: u32) {
    let id = group * THREADS + thread;
    let per_row = (p.columns + 3u) / 4u;
    if id / per_row >= p.rows {
        return;
    }
    var count = 0u;
    let start = id % per_row * 4u;
    for (var column = start; column < min(start + 4u, p.columns); column++) {
        let index = index_of(p.dense, 0u, id / per_row, column);
        count += u32(any(magnitude(bits_of(dense[index / PER_WORD], index)) != vec2(0u)));
    }
    if count > 2u {
        atomicMax(&first, ~id);
    }
}
