// Copies elements bit for bit from one window of the source: in order, or with INDEXED from the
// places that `sources` names.

#include common/entry
#include common/element
#include common/store

struct Params {
    groups: u32,
    count: u32,
    // The source's index that its binding starts at. It wraps below 0 for a copy in order.
    window_start: u32,
    window_len: u32,
    first_out: u32,
}

@group(0) @binding(1) var<storage, read> source: array<RawWord>;
@group(0) @binding(2) var<storage, read> sources: array<vec2<u32>>;

fn run(group: u32) {
    let id = group * THREADS + thread;
    if id >= p.count {
        return;
    }
#if INDEXED
    let index = sources[id].x - p.window_start;
#else
    let index = id - p.window_start;
#end
    if index < p.window_len {
        store_bits(p.first_out + id, bits_of(source[index / PER_WORD], index));
    }
}
