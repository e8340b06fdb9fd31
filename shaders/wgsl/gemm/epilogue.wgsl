// The one epilogue, for four neighbouring columns at a time. `read_terms` starts the loads, so a
// kernel can call it early, and `finish` computes and stores.
//
// With QUADS every operand is aligned and moves in fours. With PARTIAL the sums go to scratch, and
// gemm/reduce finishes them.

#if PARTIAL
@group(0) @binding(8) var<storage, read_write> partials: array<Sums>;

alias Terms = u32;

fn read_terms(batch: u32, row: u32, column: u32) -> Terms {
    return 0u;
}

fn finish(part: u32, batch: u32, row: u32, column: u32, sums: Sums, terms: Terms) {
    if row < p.m && column < p.n {
        partials[partial_index(p.parts + part, batch, row, column)] = sums;
    }
}
#else
#include gemm/activation

// The bits of `p.terms`.
const C_OPERAND = 1u;
const C_OUTPUT = 2u;
const BIAS = 4u;
const RESIDUAL_OPERAND = 8u;
const RESIDUAL_OUTPUT = 16u;

#if QUADS
#if HALF
alias Quad = vec2<u32>;

fn widen_quad(quad: Quad) -> vec4<Real> {
    return vec4(widen_pair(quad.x), widen_pair(quad.y));
}
#else
alias Quad = vec4<Real>;

fn widen_quad(quad: Quad) -> vec4<Real> {
    return quad;
}
#end

alias TermWord = Quad;

#for t in c bias residual
fn read_$t(batch: u32, row: u32, column: u32) -> Quad {
    return $t[index_of(p.$t, batch, row, column / 4u)];
}
#end

#if HALF_OUT
@group(0) @binding(8) var<storage, read_write> out: array<Quad>;

fn read_out(batch: u32, row: u32, column: u32) -> vec4<Real> {
    return widen_quad(out[index_of(p.out, batch, row, column / 4u)]);
}

fn write_out(batch: u32, row: u32, column: u32, y: vec4<Real>) {
    let halves = vec2(narrow(y.x), narrow(y.z)) | (vec2(narrow(y.y), narrow(y.w)) << vec2(16u));
    out[index_of(p.out, batch, row, column / 4u)] = halves;
}
#else
@group(0) @binding(8) var<storage, read_write> out: array<vec4<Real>>;

fn read_out(batch: u32, row: u32, column: u32) -> vec4<Real> {
    return out[index_of(p.out, batch, row, column / 4u)];
}

fn write_out(batch: u32, row: u32, column: u32, y: vec4<Real>) {
    out[index_of(p.out, batch, row, column / 4u)] = y;
}
#end
#else
#include common/store

alias Quad = vec4<Real>;
alias TermWord = Word;

fn widen_quad(quad: Quad) -> vec4<Real> {
    return quad;
}

// Columns past the end repeat the last one.
fn indices_of(at: vec4<u32>, batch: u32, row: u32, column: u32) -> vec4<u32> {
    return index_of(at, batch, row, 0u) + min(column + vec4(0u, 1u, 2u, 3u), vec4(p.n - 1u)) * at.w;
}

#for t in c bias residual
fn read_$t(batch: u32, row: u32, column: u32) -> Quad {
    let indices = indices_of(p.$t, batch, row, column);
    var quad: Quad;
#for i in x y z w
    quad.$i = element_of($t[indices.$i / PER_WORD], indices.$i);
#end
    return quad;
}
#end

fn read_out(batch: u32, row: u32, column: u32) -> vec4<Real> {
    let indices = indices_of(p.out, batch, row, column);
    return vec4(stored(indices.x), stored(indices.y), stored(indices.z), stored(indices.w));
}

fn write_out(batch: u32, row: u32, column: u32, y: vec4<Real>) {
    let indices = indices_of(p.out, batch, row, column);
#if HALF_OUT
    // A whole word needs none of the atomics that half of one does.
    if p.out.w == 1u && column + 3u < p.n {
        let halves = vec4(narrow(y.x), narrow(y.y), narrow(y.z), narrow(y.w));
        let pairs = halves.xyz | (halves.yzw << vec3(16u));
        if indices.x % 2u == 0u {
            atomicStore(&out[indices.x / 2u], pairs.x);
            atomicStore(&out[indices.z / 2u], pairs.z);
        } else {
            store_bits(indices.x, vec2(halves.x, 0u));
            atomicStore(&out[indices.y / 2u], pairs.y);
            store_bits(indices.w, vec2(halves.w, 0u));
        }
        return;
    }
#end
#for i in 0 1 2 3
    if column + $i < p.n { store(indices[$i], y[$i]); }
#end
}
#end

@group(0) @binding(4) var<storage, read> c: array<TermWord>;
@group(0) @binding(5) var<storage, read> bias: array<TermWord>;
@group(0) @binding(6) var<storage, read> residual: array<TermWord>;

struct Terms {
    c: Quad,
    bias: Quad,
    residual: Quad,
}

fn has(term: u32) -> bool {
    return (p.terms & term) != 0u;
}

fn read_terms(batch: u32, row: u32, column: u32) -> Terms {
    var terms = Terms();
    let inside = row < p.m && column < p.n;
    if inside && has(C_OPERAND) { terms.c = read_c(batch, row, column); }
    if inside && has(BIAS) { terms.bias = read_bias(batch, row, column); }
    if inside && has(RESIDUAL_OPERAND) { terms.residual = read_residual(batch, row, column); }
    return terms;
}

fn finish(part: u32, batch: u32, row: u32, column: u32, sums: Sums, terms: Terms) {
    if row >= p.m || column >= p.n {
        return;
    }
    var addend = widen_quad(terms.c);
    var last = widen_quad(terms.residual);
    if has(C_OUTPUT) { addend = read_out(batch, row, column); }
    if has(RESIDUAL_OUTPUT) { last = read_out(batch, row, column); }
    let alpha = real_from_bits(p.alpha);
#if GATED
    let y = activate(alpha * sums[0] + widen_quad(terms.bias)) * (alpha * sums[1] + addend);
#else
    let y = activate(alpha * sums[0] + real_from_bits(p.beta) * addend + widen_quad(terms.bias));
#end
    write_out(batch, row, column, y + last);
}
#end
