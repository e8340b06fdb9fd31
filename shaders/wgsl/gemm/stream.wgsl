// Few tokens, where reading the weights is all the cost. A team of LANES threads takes four rows of
// weights and TILE_M tokens. Its threads lie along K, load one unit of each row straight into
// registers, and add their sums together at the end. A workgroup has several teams if K is short, or
// if the larger factor is transposed: then, with ACROSS, neighbouring threads are in neighbouring teams.

#include gemm/operands

const TEAMS = THREADS / LANES;

fn team() -> u32 {
    return select(thread / LANES, thread % TEAMS, ACROSS == 1u);
}

fn lane() -> u32 {
    return select(thread % LANES, thread / TEAMS, ACROSS == 1u);
}

var<private> sums: array<Sums, TILE_M>;

alias Tokens = array<array<Real, CHUNK>, UNIT_CHUNKS>;

#if PICKS
// Each kept weight picks its element of a token. For few, that is less work than expanding weights.
fn add_dot(sum: Real, tokens: Tokens, unit: Unit, chunk: u32) -> Real {
    let kept = widen_chunk(unit.kept);
    let masks = unit_masks(unit.masks, chunk / 2u);
    var total = sum;
#for g in UNIT_GROUPS
    {
#for i in 0 1 2 3
        let x_$i = tokens[(4 * $g + $i) / CHUNK][(4 * $g + $i) % CHUNK];
        let has_$i = (masks & (1u << (4 * $g + $i))) != 0u;
#end
        total = fma(select(select(x_2, x_1, has_1), x_0, has_0), kept[2 * $g], total);
        total = fma(select(select(x_1, x_2, has_2), x_3, has_3), kept[2 * $g + 1], total);
    }
#end
    return total;
}
#else
fn add_dot(sum: Real, tokens: Tokens, unit: Unit, chunk: u32) -> Real {
    let dense = dense_chunks(unit, chunk);
    var total = sum;
#for h in UNIT_CHUNKS
    let widened_$h = widen_chunk(dense[$h]);
#for e in CHUNK
    total = fma(tokens[$h][$e], widened_$h[$e], total);
#end
#end
    return total;
}
#end

alias Units = array<array<Unit, 4>, SIDES>;

fn fetch(job: Job, at: vec2<u32>) -> Units {
    var units: Units;
#for s in SIDES
#for r in 0 1 2 3
    units[$s][$r] = read_weights_$s(job, $r, at);
#end
#end
    return units;
}

fn accumulate(job: Job, chunk: u32, units: Units) {
#for i in TILE_M
    var tokens_$i: Tokens;
#for h in UNIT_CHUNKS
    let read_$i_$h = read_a(job, $i, vec2(0u, min(chunk + $h, job.end - 1u)));
    tokens_$i[$h] = widen_chunk(select(vec4(0u), a_chunk(read_$i_$h), $h == 0 || chunk + $h < job.end));
#end
#end
#for s in SIDES
#for r in 0 1 2 3
#for i in TILE_M
    sums[$i][$s][$r] = add_dot(sums[$i][$s][$r], tokens_$i, units[$s][$r], chunk);
#end
#end
#end
}

// Each of these leaves the total for token `lane()` in the lanes below TILE_M.
#if SUBGROUPS
var<workgroup> subtotals: array<array<Sums, TILE_M>, MOST_SUBGROUPS>;

fn gather() -> Sums {
#for i in TILE_M
#for s in SIDES
    subtotals[subgroup][$i][$s] = subgroupAdd(sums[$i][$s]);
#end
#end
    workgroupBarrier();
    var total = Sums();
    for (var other = 0u; other < subgroups; other++) {
#for s in SIDES
        total[$s] += subtotals[other][thread % TILE_M][$s];
#end
    }
    return total;
}
#else
var<workgroup> subtotals: array<Sums, THREADS>;

fn team_sum(mine: Sums) -> Sums {
    workgroupBarrier();
    subtotals[thread] = mine;
    let apart = select(1u, TEAMS, ACROSS == 1u);
    for (var half = LANES / 2u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if lane() < half {
#for s in SIDES
            subtotals[thread][$s] += subtotals[thread + half * apart][$s];
#end
        }
    }
    workgroupBarrier();
    return subtotals[thread - lane() * apart];
}

fn gather() -> Sums {
    var all_sums = sums;
    var total = Sums();
    for (var result = 0u; result < TILE_M; result++) {
        let sum = team_sum(all_sums[result]);
        if lane() == result {
            total = sum;
        }
    }
    return total;
}
#end

fn run(group: u32) {
    let id = group * TEAMS + team();
    let job = job_of(min(id, jobs() - 1u));
    let own = lane() * UNIT_CHUNKS;
    for (var step = job.start; step + own < job.end; step += LANES * UNIT_CHUNKS) {
        accumulate(job, step + own, fetch(job, vec2(step, own)));
    }
    let total = gather();
    if lane() < TILE_M && id < jobs() {
        let row = job.row + lane();
        finish(job.part, job.batch, row, job.column, total, read_terms(job.batch, row, job.column));
    }
}
