// With RESCALED, two kernels share the tiles of a bf16 product. Matrix units take those whose rows
// gemm/rescale copied exactly, and register tiles take the rest from the factors themselves.

#if RESCALED
// For each batch, the greatest biased exponent in each row of A and then of each side's weights.
@group(0) @binding(7) var<storage, read> tops: array<u32>;

// The top of a row that lost a bit, or that is not finite.
const INEXACT = 0xffu;

var<workgroup> tile_tops: array<u32, TILE_ROWS>;
var<workgroup> tile_is_exact: u32;

// Batches and rows that repeat were copied once.
fn top_of(placement: vec4<u32>, first: u32, batch: u32, row: u32) -> u32 {
    let at = select(vec2(batch, row), vec2(0u), placement.yz == vec2(0u));
    return tops[first + at.x * (p.m + SIDES * p.n) + at.y];
}

// Starts and ends with a barrier.
fn is_exact(job: Job) -> bool {
    if thread == 0u {
        tile_is_exact = 1u;
    }
    workgroupBarrier();
    for (var row = thread; row < TILE_ROWS; row += THREADS) {
        var top = top_of(p.a, 0u, job.batch, min(job.row + row, p.m - 1u));
#for s in SIDES
        if row >= TILE_M + $s * TILE_N {
            let column = min(job.column + (row - TILE_M) % TILE_N, p.n - 1u);
            top = top_of(p.weights_$s, p.m + $s * p.n, job.batch, column);
        }
#end
        tile_tops[row] = top;
        if top == INEXACT {
            tile_is_exact = 0u;
        }
    }
    return workgroupUniformLoad(&tile_is_exact) == 1u;
}

// Undoes both factors' scales, whose product f32 may not hold. `at` is the place in the tile.
fn unscaled(sums: Sums, at: vec2<u32>) -> Sums {
    var result: Sums;
#for s in SIDES
    {
        let first = TILE_M + $s * TILE_N + at.y;
        let columns = vec4(tile_tops[first], tile_tops[first + 1u], tile_tops[first + 2u], tile_tops[first + 3u]);
        let bits = bitcast<vec4<u32>>(sums[$s]);
        let old = (bits >> vec4(23u)) & vec4(0xffu);
        let exponent = vec4<i32>(old + columns + tile_tops[min(at.x, TILE_M - 1u)]) - 2 * (127 + 15);
        let finite = (vec4<u32>(exponent) << vec4(23u)) | (bits & vec4(0x7fffffu));
        let size = select(finite, vec4(REAL_INFINITY.x), exponent >= vec4(0xff));
        let vanishes = (old == vec4(0u)) | (exponent <= vec4(0));
        result[$s] = bitcast<vec4<f32>>((bits & vec4(0x80000000u)) | select(size, vec4(0u), vanishes));
    }
#end
    return result;
}
#end
