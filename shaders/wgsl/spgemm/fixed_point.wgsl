// Sums that are the same in any order. Each term is cut to a multiple of 2^-30 of the greatest term's
// leading bit (2^-62 for f64), which is finer than `Real`, and added as an integer in two's complement.
// The last word takes only carries, so no number of terms overflows it.
//
// If any term is not finite, the first word counts those that may be +infinity, and the second those
// that may be -infinity. A NaN counts as both.

alias Sum = vec3<u32>;

#if F64
const SUM_WORDS = 3u;
const NOT_FINITE = 0x7ffu;

fn exponent_field(value: Real) -> u32 {
    return (real_bits(value).y >> 20u) & NOT_FINITE;
}

fn power_of(exponent: u32) -> Real {
    return real_from_bits(vec2(0u, exponent << 20u));
}

fn size_below(exponent: u32, value: Real) -> Sum {
    let leading = u64(exponent_field(value) != 0u) << 62u;
    let size = (leading | ((bitcast<u64>(value) << 12u) >> 2u)) >> min(exponent - exponent_of(value), 63u);
    return Sum(u32(size), u32(size >> 32u), 0u);
}
#else
const SUM_WORDS = 2u;
const NOT_FINITE = 0xffu;

fn exponent_field(value: Real) -> u32 {
    return (real_bits(value).x >> 23u) & NOT_FINITE;
}

fn power_of(exponent: u32) -> Real {
    return real_from_bits(vec2(exponent << 23u, 0u));
}

fn size_below(exponent: u32, value: Real) -> Sum {
    let leading = u32(exponent_field(value) != 0u) << 30u;
    return Sum((leading | ((real_bits(value).x << 9u) >> 2u)) >> min(exponent - exponent_of(value), 31u), 0u, 0u);
}
#end

// Biased, and never 0: subnormals have the scale of the least normal numbers.
fn exponent_of(value: Real) -> u32 {
    return max(exponent_field(value), 1u);
}

fn negated(sum: Sum) -> Sum {
    return ~sum + Sum(1u, u32(sum.x == 0u), u32((sum.x | sum.y) == 0u));
}

// `exponent` is the greatest among the sum's terms.
fn to_fixed_point(value: Real, exponent: u32) -> Sum {
    let negative = any(real_bits(value) != (real_bits(value) & REAL_MAGNITUDE));
    if exponent == NOT_FINITE {
        let signs = vec2(!negative, negative) | vec2(is_nan(value));
        return Sum(vec2<u32>(signs) * u32(exponent_of(value) == NOT_FINITE), 0u);
    }
    let size = size_below(exponent, value);
    return select(size, negated(size), negative);
}

fn from_fixed_point(sum: Sum, exponent: u32) -> Real {
    if exponent == NOT_FINITE {
        let sign = select(real_bits(Real(-1.0)) & ~REAL_MAGNITUDE, vec2(0u), sum.y == 0u);
        return real_from_bits(select(REAL_INFINITY | sign, REAL_MAGNITUDE, sum.x != 0u && sum.y != 0u));
    }
    let negative = i32(sum[SUM_WORDS - 1u]) < 0;
    let size = select(sum, negated(sum), negative);
    var value = Real();
#for w in 0 1 2
    if $w < SUM_WORDS {
        value = value * Real(0x1p-32) + Real(size[$w]);
    }
#end
    // Through its bits, so that no compiler joins these scales into one that overflows.
    value = real_from_bits(real_bits(value * Real(4.0)) & REAL_MAGNITUDE);
    return select(value, -value, negative) * power_of(exponent);
}
