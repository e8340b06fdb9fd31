// 2:4 weights and a few tokens. The weights stay compressed in registers, and each kept one looks up
// its column of four tokens in workgroup memory, so nothing is expanded and no zero is multiplied.
// A team of LANES threads takes four rows of weights. Its threads lie along K, a unit each in a step.

#include gemm/operands

const LANES = 32u;
const STEP = 2u * LANES;
// A unit's columns are LANES apart, so that each lane keeps to its own banks.
const QUAD_COLUMNS = 2u * CHUNK * LANES;

// It also has room for four sums of every thread.
var<workgroup> columns: array<vec4<Real>, TOKEN_QUADS * QUAD_COLUMNS>;
// Of four tokens each.
var<private> sums: array<array<array<vec4<Real>, TOKEN_QUADS>, 4>, SIDES>;

struct Fetched {
    units: array<array<Unit, 4>, SIDES>,
    tokens: array<AChunk, 4>,
}

// The chunk of a step that this thread stages, for four tokens.
fn staged_chunk() -> u32 {
    return thread % LANES * 2u + thread / LANES % 2u;
}

fn fetch(job: Job, step: u32) -> Fetched {
    var fetched: Fetched;
    let own = min(step + thread % LANES * 2u, (job.end - 1u) & ~1u);
#for r in 0 1 2 3
#for s in SIDES
    fetched.units[$s][$r] = read_weights_$s(job, thread / LANES * 4u + $r, vec2(0u, own));
#end
#end
    if thread < STEP * TOKEN_QUADS {
#for i in 0 1 2 3
        fetched.tokens[$i] = read_a(job, thread / STEP * 4u + $i, vec2(0u, min(step + staged_chunk(), job.end - 1u)));
#end
    }
    return fetched;
}

fn stash(tokens: array<AChunk, 4>, inside: bool) {
    if thread < STEP * TOKEN_QUADS {
#for i in 0 1 2 3
        let x_$i = widen_chunk(select(vec4(0u), a_chunk(tokens[$i]), inside));
#end
        let first = thread / LANES * CHUNK * LANES + thread % LANES;
#for e in CHUNK
        columns[first + $e * LANES] = vec4(x_0[$e], x_1[$e], x_2[$e], x_3[$e]);
#end
    }
}

// In each nibble, the places of the mask's first and second bit.
fn places_of(masks: u32) -> vec2<u32> {
    let absent = ~vec2(masks, masks >> 3u) & vec2(0x1111u);
    let skipped = absent + (absent & ~vec2(masks >> 1u, masks >> 2u));
    return vec2(skipped.x, ~skipped.y);
}

fn accumulate(units: array<array<Unit, 4>, SIDES>, chunk: u32) {
    let first = thread % LANES;
#for s in SIDES
#for r in 0 1 2 3
    {
        let kept = widen_chunk(units[$s][$r].kept);
        let places = places_of(unit_masks(units[$s][$r].masks, chunk / 2u));
#for e in CHUNK
        let at_$e = (first | (((places[$e % 2] >> ($e / 2 * 4)) & 3u) * LANES)) + $e / 2 * 4 * LANES;
#for q in TOKEN_QUADS
        sums[$s][$r][$q] = fma(vec4(kept[$e]), columns[at_$e + $q * QUAD_COLUMNS], sums[$s][$r][$q]);
#end
#end
    }
#end
#end
}

// Adds up the lanes of a team. Each gets the four rows' sums for token `lane % 4`.
fn gather(own: array<vec4<Real>, 4>) -> vec4<Real> {
    var total = vec4<Real>();
    let lane = thread % LANES;
    workgroupBarrier();
#for i in 0 1 2 3
    columns[thread / LANES * 4u * LANES + $i * LANES + lane] = vec4(own[0][$i], own[1][$i], own[2][$i], own[3][$i]);
#end
    workgroupBarrier();
    // Eight lanes for each token, and then one.
    let first = thread / LANES * 4u * LANES + lane / 8u * LANES + lane % 8u;
    columns[first] = (columns[first] + columns[first + 8u]) + (columns[first + 16u] + columns[first + 24u]);
    workgroupBarrier();
#for i in 0 1 2 3 4 5 6 7
    total += columns[thread / LANES * 4u * LANES + lane % 4u * LANES + ($i + lane % 4u) % 8u];
#end
    return total;
}

fn run(group: u32) {
    let job = job_of(group);
    let lane = thread % LANES;
    for (var step = job.start; step < job.end; step += STEP) {
        let fetched = fetch(job, step);
        workgroupBarrier();
        stash(fetched.tokens, step + staged_chunk() < job.end);
        workgroupBarrier();
        if step + 2u * lane < job.end {
            accumulate(fetched.units, step + 2u * lane);
        }
    }
    var total = Sums();
#for s in SIDES
#for q in TOKEN_QUADS
    let sum_$s_$q = gather(array(sums[$s][0][$q], sums[$s][1][$q], sums[$s][2][$q], sums[$s][3][$q]));
    total[$s] = select(total[$s], sum_$s_$q, lane / 4u == $q);
#end
#end
    if lane < TILE_M {
        let column = job.column + thread / LANES * 4u;
        finish(job.part, job.batch, job.row + lane, column, total, read_terms(job.batch, job.row + lane, column));
    }
}
