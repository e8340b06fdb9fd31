// What every GEMM shader is told. SIDES is 2 for the gated form, whose second side is the factor.

#include common/entry
#include common/element

struct Params {
    groups: u32,
    m: u32,
    n: u32,
    batches: u32,
    k: u32,
    // Each split's share of K, in chunks.
    split_chunks: u32,
    splits: u32,
    // The partial sums of earlier dispatches.
    parts: u32,
    tiles_m: u32,
    tiles_n: u32,
    activation: u32,
    terms: u32,
    alpha: vec2<u32>,
    beta: vec2<u32>,
    // In chunks, or for a loose factor in elements.
    a: vec4<u32>,
    weights_0: vec4<u32>,
    weights_1: vec4<u32>,
    // In elements, or with QUADS in fours. The gated form has its second bias in place of C.
    c: vec4<u32>,
    bias: vec4<u32>,
    residual: vec4<u32>,
    out: vec4<u32>,
}

// The sums for four neighbouring columns of the output.
alias Sums = array<vec4<Real>, SIDES>;

fn partial_index(part: u32, batch: u32, row: u32, column: u32) -> u32 {
    return ((part * p.batches + batch) * p.m + row) * ((p.n + 3u) / 4u) + column / 4u;
}
