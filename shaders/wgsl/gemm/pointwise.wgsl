// `out = f(sums) * gate * factor + residual`, where `f` is an activation or its derivative.
//
// A thread takes one item. With QUADS an item is four aligned elements, and otherwise it is one.

#include common/entry
#include common/element
#include gemm/activation

struct Params {
    groups: u32,
    batches: u32,
    rows: u32,
    columns: u32,
    activation: u32,
    derivative: u32,
    // A bit each for the gate, the factor, the residual, and a residual that is the output.
    terms: u32,
    sums: vec4<u32>,
    gate: vec4<u32>,
    factor: vec4<u32>,
    residual: vec4<u32>,
    out: vec4<u32>,
}

#if QUADS
alias SumItem = vec4<Real>;
#if HALF
alias Item = vec2<u32>;
#else
alias Item = vec4<Real>;
#end
@group(0) @binding(8) var<storage, read_write> out: array<Item>;
#else
alias SumItem = Real;
alias Item = Word;
#include common/store
#end

@group(0) @binding(1) var<storage, read> sums: array<SumItem>;
@group(0) @binding(2) var<storage, read> gate: array<SumItem>;
@group(0) @binding(3) var<storage, read> factor: array<Item>;
@group(0) @binding(4) var<storage, read> residual: array<Item>;

#for name in factor residual out
fn load_$name(index: u32) -> vec4<Real> {
#if QUADS
    let item = $name[index];
#if HALF
    return vec4(widen_pair(item.x), widen_pair(item.y));
#else
    return item;
#end
#else
    return vec4(one_of_$name(index));
#end
}
#end

#if QUADS
fn store_item(index: u32, y: vec4<Real>) {
#if HALF
    out[index] = vec2(narrow(y.x) | (narrow(y.y) << 16u), narrow(y.z) | (narrow(y.w) << 16u));
#else
    out[index] = y;
#end
}
#else
#for name in factor residual
fn one_of_$name(index: u32) -> Real {
    return element_of($name[index / PER_WORD], index);
}
#end

fn one_of_out(index: u32) -> Real {
    return stored(index);
}

fn store_item(index: u32, y: vec4<Real>) {
    store(index, y.x);
}
#end

// The activation's derivative. It is found at -|x|, where nothing cancels, and then mirrored.
fn slope(x: Real) -> Real {
    let a = min(abs(x), FAR);
    var y = Real(0.0);
    switch p.activation {
        case 1u: {
            y = select(Real(0.0), Real(1.0), x > 0.0);
        }
        case 2u: {
            let below = decay(0.5 * a * a) * (scaled_normal_tail(a) - 0.3989422804014327 * a);
            y = select(1.0 - below, below, x < 0.0);
        }
        case 3u, 4u: {
            let linear = select(a, 1.5957691216057308 * a, p.activation == 3u);
            let cubic = select(Real(0.0), 0.044715 * linear * a * a, p.activation == 3u);
            let tail = logistic_tail(linear + cubic);
            let below = tail - (linear + 3.0 * cubic) * tail * (1.0 - tail);
            y = select(1.0 - below, below, x < 0.0);
        }
        case 5u, 6u: {
            let steepness = select(Real(1.0), Real(2.0), p.activation == 6u);
            let tail = logistic_tail(steepness * a);
            y = steepness * steepness * tail * (1.0 - tail);
        }
        default: {
            return Real(1.0);
        }
    }
    return select(y, x, is_nan(x));
}

fn run(group: u32) {
    let id = group * THREADS + thread;
    let column = id % p.columns;
    let row = id / p.columns % p.rows;
    let batch = id / p.columns / p.rows;
    if batch >= p.batches {
        return;
    }
#for name in sums gate factor residual out
    let in_$name = index_of(p.$name, batch, row, column);
#end
    var y = vec4<Real>(sums[in_sums]);
    if p.derivative != 0u {
        y = vec4(slope(y.x), slope(y.y), slope(y.z), slope(y.w));
    } else {
        y = activate(y);
    }
    if (p.terms & 1u) != 0u {
        y *= gate[in_gate];
    }
    if (p.terms & 2u) != 0u {
        y *= load_factor(in_factor);
    }
    if (p.terms & 4u) != 0u {
        y += load_residual(in_residual);
    }
    if (p.terms & 8u) != 0u {
        y += load_out(in_out);
    }
    store_item(in_out, y);
}
