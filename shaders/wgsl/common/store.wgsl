// Single elements of the output, which has 16-bit elements if HALF_OUT is set and `Real` ones if not.

#if HALF_OUT
@group(0) @binding(8) var<storage, read_write> out: array<atomic<u32>>;

// Another thread may own the other half of the word, so only this half's bits change.
fn store_bits(index: u32, bits: vec2<u32>) {
    let shift = index % 2u * 16u;
    atomicAnd(&out[index / 2u], ~(0xffffu << shift));
    atomicOr(&out[index / 2u], bits.x << shift);
}

fn store(index: u32, value: Real) {
    store_bits(index, rounded_bits(value));
}

fn stored(index: u32) -> Real {
    return element_of(atomicLoad(&out[index / 2u]), index);
}
#else
@group(0) @binding(8) var<storage, read_write> out: array<RawWord>;

fn store_bits(index: u32, bits: vec2<u32>) {
#if F64
    out[index] = bits;
#else
    out[index] = bits.x;
#end
}

fn store(index: u32, value: Real) {
    store_bits(index, real_bits(value));
}

fn stored(index: u32) -> Real {
    return real_from_bits(vec2<u32>(out[index]));
}
#end
