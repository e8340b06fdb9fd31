// The main loop of the kernels that stage tiles in workgroup memory. A step is TILE_CHUNKS of K.
// Loads run AHEAD steps before their use, and wait in registers. With two BUFFERS a step needs one
// barrier. 2:4 weights are expanded on their way into the tile.
//
// The kernel defines `put(buffer, row, chunk, bits)` and `accumulate(buffer)`. The tile's rows are
// those of A, and then each side's weights.

#include gemm/operands

const TILE_ROWS = TILE_M + SIDES * TILE_N;
const TILE_UNITS = TILE_CHUNKS / UNIT_CHUNKS;

struct Fetched {
    a: array<vec4<u32>, A_LOADS>,
    weights: array<array<Unit, WEIGHT_LOADS>, SIDES>,
}

// The row and chunk of this thread's load, where a row has `per_row` loads.
fn spot(load: u32, per_row: u32) -> vec2<u32> {
    return vec2(load * (THREADS / per_row) + thread / per_row, thread % per_row * (TILE_CHUNKS / per_row));
}

fn in_tile(load: u32, per_row: u32, rows: u32) -> bool {
    return (load + 1u) * THREADS <= rows * per_row || spot(load, per_row).x < rows;
}

fn fetch(job: Job, chunk: u32) -> Fetched {
    var fetched = Fetched();
#for l in WEIGHT_LOADS
    if in_tile($l, TILE_UNITS, TILE_N) {
        let at = spot($l, TILE_UNITS);
#for s in SIDES
        fetched.weights[$s][$l] = read_weights_$s(job, at.x, chunk + at.y);
#end
    }
#end
#for l in A_LOADS
    if in_tile($l, TILE_CHUNKS, TILE_M) {
        let at = spot($l, TILE_CHUNKS);
        fetched.a[$l] = read_a(job, at.x, chunk + at.y);
    }
#end
    return fetched;
}

fn stash(fetched: Fetched, chunk: u32, buffer: u32) {
#for l in WEIGHT_LOADS
    if in_tile($l, TILE_UNITS, TILE_N) {
        let at = spot($l, TILE_UNITS);
#for s in SIDES
        let dense_$s = dense_chunks(fetched.weights[$s][$l], chunk + at.y);
#for h in UNIT_CHUNKS
        put(buffer, TILE_M + $s * TILE_N + at.x, at.y + $h, dense_$s[$h]);
#end
#end
    }
#end
#for l in A_LOADS
    if in_tile($l, TILE_CHUNKS, TILE_M) {
        let at = spot($l, TILE_CHUNKS);
        put(buffer, at.x, at.y, fetched.a[$l]);
    }
#end
}

fn multiply(job: Job) {
#for d in AHEAD
    var fetched_$d = fetch(job, job.start + $d * TILE_CHUNKS);
#end
    var buffer = 0u;
    var chunk = job.start;
    loop {
#for d in AHEAD
        if chunk >= job.end {
            break;
        }
        stash(fetched_$d, chunk, buffer);
        workgroupBarrier();
        fetched_$d = fetch(job, chunk + AHEAD * TILE_CHUNKS);
        accumulate(buffer);
        if BUFFERS == 1u {
            workgroupBarrier();
        }
        buffer = (buffer + 1u) % BUFFERS;
        chunk += TILE_CHUNKS;
#end
    }
}
