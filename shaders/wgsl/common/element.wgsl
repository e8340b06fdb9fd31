// The element type, chosen by F16, BF16, F32 or F64. HALF is set for the two 16-bit types.
//
// `Real` is what arithmetic uses. `Word` is what a buffer of elements is an array of. A chunk is 16
// bytes: CHUNK elements. Rounding and tests for NaN use integers, since a shader compiler may round
// either way and may assume that there is no NaN.

#if F64
enable wgpu_f64;
alias Real = f64;
#else
alias Real = f32;
#end

#if HALF
alias Word = u32;
const PER_WORD = 2u;
#else
alias Word = Real;
const PER_WORD = 1u;
#end

#if F16
fn widen_pair(word: u32) -> vec2<f32> {
    return unpack2x16float(word);
}

fn narrow(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    let size = bits & 0x7fffffffu;
    let normal = min((size - 0x37fff001u + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    // Adding a half leaves the rounded subnormal in the low bits.
    let subnormal = bitcast<u32>(bitcast<f32>(size) + 0.5) - 0x3f000000u;
    let finite = select(normal, subnormal, size < 0x38800000u);
    return ((bits >> 16u) & 0x8000u) | select(finite, 0x7e00u, is_nan(value));
}
#elif BF16
fn widen_pair(word: u32) -> vec2<f32> {
    return bitcast<vec2<f32>>(vec2(word << 16u, word & 0xffff0000u));
}

fn narrow(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan(value));
}
#end

// Element `index` of an array, from the word that holds it.
fn element_of(word: Word, index: u32) -> Real {
#if HALF
    return widen_pair(word >> (index % 2u * 16u)).x;
#else
    return word;
#end
}

fn widen_chunk(chunk: vec4<u32>) -> array<Real, CHUNK> {
#if HALF
    let low = vec4(widen_pair(chunk.x), widen_pair(chunk.y));
    let high = vec4(widen_pair(chunk.z), widen_pair(chunk.w));
    return array<Real, CHUNK>(low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w);
#elif F32
    let values = bitcast<vec4<f32>>(chunk);
    return array<Real, CHUNK>(values.x, values.y, values.z, values.w);
#else
    return array<Real, CHUNK>(real_from_bits(chunk.xy), real_from_bits(chunk.zw));
#end
}

// An element's bits travel as a low and a high word, whatever its size.

fn from_bits(bits: vec2<u32>) -> Real {
#if HALF
    return widen_pair(bits.x).x;
#else
    return real_from_bits(bits);
#end
}

fn rounded_bits(value: Real) -> vec2<u32> {
#if HALF
    return vec2(narrow(value), 0u);
#else
    return real_bits(value);
#end
}

fn magnitude(bits: vec2<u32>) -> vec2<u32> {
#if HALF
    return bits & vec2(0x7fffu, 0u);
#else
    return bits & REAL_MAGNITUDE;
#end
}

fn exceeds(left: vec2<u32>, right: vec2<u32>) -> bool {
    return select(left.y > right.y, left.x > right.x, left.y == right.y);
}

#if F64
const REAL_MAGNITUDE = vec2(0xffffffffu, 0x7fffffffu);
const REAL_INFINITY = vec2(0u, 0x7ff00000u);

fn real_bits(value: f64) -> vec2<u32> {
    return vec2(u32(bitcast<u64>(value)), u32(bitcast<u64>(value) >> 32u));
}

fn real_from_bits(bits: vec2<u32>) -> f64 {
    return bitcast<f64>(u64(bits.x) | (u64(bits.y) << 32u));
}
#else
const REAL_MAGNITUDE = vec2(0x7fffffffu, 0u);
const REAL_INFINITY = vec2(0x7f800000u, 0u);

fn real_bits(value: f32) -> vec2<u32> {
    return vec2(bitcast<u32>(value), 0u);
}

fn real_from_bits(bits: vec2<u32>) -> f32 {
    return bitcast<f32>(bits.x);
}
#end

fn is_nan(value: Real) -> bool {
    return exceeds(real_bits(value) & REAL_MAGNITUDE, REAL_INFINITY);
}

// A buffer of elements that are moved, never computed with, is an array of these.
#if F64
alias RawWord = vec2<u32>;
#else
alias RawWord = u32;
#end

fn bits_of(word: RawWord, index: u32) -> vec2<u32> {
#if HALF
    return vec2((word >> (index % 2u * 16u)) & 0xffffu, 0u);
#elif F32
    return vec2(word, 0u);
#else
    return word;
#end
}

// A chunk with `bits` as element `slot` and zero elsewhere.
fn placed(bits: vec2<u32>, slot: u32) -> vec4<u32> {
#if HALF
    return select(vec4(0u), vec4(bits.x << (slot % 2u * 16u)), vec4(0u, 1u, 2u, 3u) == vec4(slot / 2u));
#elif F32
    return select(vec4(0u), bits.xxxx, vec4(0u, 1u, 2u, 3u) == vec4(slot));
#else
    return select(vec4(0u), bits.xyxy, vec4(0u, 0u, 1u, 1u) == vec4(slot));
#end
}

fn chunk_bits(chunk: vec4<u32>, slot: u32) -> vec2<u32> {
#if F64
    return select(chunk.xy, chunk.zw, slot == 1u);
#else
    return bits_of(chunk[slot / PER_WORD], slot);
#end
}
