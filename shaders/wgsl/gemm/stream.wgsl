// Few tokens, where reading the weights is all the cost. A workgroup takes COLUMN_QUADS fours of
// weight rows and TILE_M tokens. Its threads lie along K, load straight into registers, UNROLL
// units of each row at once, and add their sums together at the end.

#include gemm/operands

const RESULTS = TILE_M * COLUMN_QUADS;
const STRIDE = THREADS * UNIT_CHUNKS;

var<private> sums: array<Sums, RESULTS>;

fn add_dot(sum: Real, left: vec4<u32>, right: vec4<u32>) -> Real {
    let tokens = widen_chunk(left);
    let weights = widen_chunk(right);
    var total = sum;
#for e in CHUNK
    total = fma(tokens[$e], weights[$e], total);
#end
    return total;
}

alias Units = array<array<array<Unit, 4>, COLUMN_QUADS>, SIDES>;

fn fetch(job: Job, chunk: u32) -> Units {
    var units: Units;
#for s in SIDES
#for j in COLUMN_QUADS
#for r in 0 1 2 3
    units[$s][$j][$r] = read_weights_$s(job, 4 * $j + $r, chunk);
#end
#end
#end
    return units;
}

fn accumulate(job: Job, chunk: u32, units: Units) {
#for h in UNIT_CHUNKS
#for i in TILE_M
    let a_$h_$i = read_a(job, $i, chunk + $h);
#end
#end
#for s in SIDES
#for j in COLUMN_QUADS
#for r in 0 1 2 3
    {
        let dense = dense_chunks(units[$s][$j][$r], chunk);
#for h in UNIT_CHUNKS
#for i in TILE_M
        sums[$i * COLUMN_QUADS + $j][$s][$r] = add_dot(sums[$i * COLUMN_QUADS + $j][$s][$r], a_$h_$i, dense[$h]);
#end
#end
    }
#end
#end
#end
}

// Each of these leaves the total for result `thread` in the threads below RESULTS.
#if SUBGROUPS
var<workgroup> subtotals: array<array<Sums, RESULTS>, MOST_SUBGROUPS>;

fn gather() -> Sums {
#for i in TILE_M
#for j in COLUMN_QUADS
#for s in SIDES
    subtotals[subgroup][$i * COLUMN_QUADS + $j][$s] = subgroupAdd(sums[$i * COLUMN_QUADS + $j][$s]);
#end
#end
#end
    workgroupBarrier();
    var total = Sums();
    for (var other = 0u; other < subgroups; other++) {
#for s in SIDES
        total[$s] += subtotals[other][thread % RESULTS][$s];
#end
    }
    return total;
}
#else
var<workgroup> subtotals: array<Sums, THREADS>;

fn team_sum(mine: Sums) -> Sums {
    workgroupBarrier();
    subtotals[thread] = mine;
    for (var half = THREADS / 2u; half > 0u; half /= 2u) {
        workgroupBarrier();
        if thread < half {
#for s in SIDES
            subtotals[thread][$s] += subtotals[thread + half][$s];
#end
        }
    }
    workgroupBarrier();
    return subtotals[0];
}

fn gather() -> Sums {
    var all_sums = sums;
    var total = Sums();
    for (var result = 0u; result < RESULTS; result++) {
        let sum = team_sum(all_sums[result]);
        if thread == result {
            total = sum;
        }
    }
    return total;
}
#end

fn run(group: u32) {
    let job = job_of(group);
    let row = select(job.row + thread / COLUMN_QUADS, p.m, thread >= RESULTS);
    let column = job.column + thread % COLUMN_QUADS * 4u;
    let terms = read_terms(job.batch, row, column);
    for (var start = job.start; start < job.end; start += UNROLL * STRIDE) {
        let chunk = start + thread * UNIT_CHUNKS;
#for u in UNROLL
        let units_$u = fetch(job, chunk + $u * STRIDE);
#end
#for u in UNROLL
        accumulate(job, chunk + $u * STRIDE, units_$u);
#end
    }
    finish(job.part, job.batch, row, column, gather(), terms);
}
