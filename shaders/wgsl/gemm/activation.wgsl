// The activations. Each is built from a tail that decays with |x|, so nothing overflows or cancels.

#if F64
// Every tail is 0 from here on.
const FAR = 1000.0;
const TANH_SERIES_END = 0x1p-14;

// e to the power -a, for a ≥ 0.
fn decay(a: f64) -> f64 {
    let twos = u32(f32(min(a, 708.0)) * 1.442695 + 0.5);
    // ln 2 in two parts, the first short enough for an exact product.
    let rest = fma(f64(twos), 1.9082149292705877e-10, fma(f64(twos), 0.6931471803691238, -min(a, 708.0)));
    var series = f64(1.0 / 6227020800.0);
#for f in 479001600 39916800 3628800 362880 40320 5040 720 120 24 6 2 1 1
    series = fma(series, rest, 1.0 / $f.0);
#end
    return select(series * real_from_bits(vec2(0u, (1023u - twos) << 20u)), 0.0, a > 708.0);
}

// Φ(-a)·exp(a²/2), interpolated at Chebyshev nodes.
fn scaled_normal_tail(a: f64) -> f64 {
    let u = (a - 4.0) / (a + 4.0);
    var sum = f64(2.4150969071050322e-9);
#for c in 7.128471945430787e-8 4.149992214423814e-7 7.872694456154957e-7 -8.206672899583287e-7
    sum = fma(sum, u, $c);
#end
#for c in -4.3389185920699266e-6 4.61358712242283e-6 2.864892999597998e-5 -4.555209095336513e-5
    sum = fma(sum, u, $c);
#end
#for c in -1.8718377750324286e-4 6.38813683775329e-4 5.075620252063919e-4 -8.492095478140107e-3
    sum = fma(sum, u, $c);
#end
#for c in 0.03086480410813326 -0.07170740733776257 0.12437925533924032 -0.17039772154845545
    sum = fma(sum, u, $c);
#end
    return fma(sum, u, 0.09441064130196898);
}
#else
const FAR = 128.0;
const TANH_SERIES_END = 0x1p-5;

fn decay(a: f32) -> f32 {
    return exp(-a);
}

fn scaled_normal_tail(a: f32) -> f32 {
    let u = (a - 3.0) / (a + 3.0);
    var sum = -3.7033193e-4;
#for c in -8.99329787e-4 2.96650147e-3 6.13578296e-3 -0.0462188229 0.123224463 -0.206402493 0.121513952
    sum = fma(sum, u, $c);
#end
    return sum;
}
#end

// Φ(-a). For 16-bit types, a polynomial for its logarithm is within 1e-6 and saves a division.
fn normal_tail(a: Real) -> Real {
#if HALF
    var power = -5.12355204e-4;
#for c in 7.34693772e-3 -0.0524541059 -0.459343808 -1.15106783 -1.0
    power = fma(power, a, $c);
#end
    return exp2(power);
#else
    return decay(0.5 * a * a) * scaled_normal_tail(a);
#end
}

// 1/(1 + eᵃ).
fn logistic_tail(a: Real) -> Real {
    let small = decay(a);
    return small / (1.0 + small);
}

fn activate(x: vec4<Real>) -> vec4<Real> {
    let a = min(abs(x), vec4<Real>(FAR));
    let negative = x < vec4<Real>(0.0);
    var y = select(x, vec4<Real>(0.0), negative);
    switch p.activation {
        case 1u: {}
        case 2u: {
#for i in x y z w
            y.$i -= a.$i * normal_tail(a.$i);
#end
        }
        case 3u, 4u: {
            let cubic = a * (1.5957691216057308 + 0.07135481627260025 * a * a);
            let steepened = select(a, cubic, p.activation == 3u);
#for i in x y z w
            y.$i -= a.$i * logistic_tail(steepened.$i);
#end
        }
        case 5u: {
#for i in x y z w
            y.$i = logistic_tail(a.$i);
#end
            y = select(1.0 - y, y, negative);
        }
        case 6u: {
#for i in x y z w
            y.$i = 1.0 - 2.0 * logistic_tail(2.0 * a.$i);
#end
            y = select(y, a - a * a * a * (1.0 / 3.0), a < vec4<Real>(TANH_SERIES_END));
            y = select(y, -y, negative);
        }
        default: {
            return x;
        }
    }
    return select(y, x, vec4(is_nan(x.x), is_nan(x.y), is_nan(x.z), is_nan(x.w)));
}
