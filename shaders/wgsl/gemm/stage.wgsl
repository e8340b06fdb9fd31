// The main loop of the kernels that stage tiles in workgroup memory. A step is TILE_CHUNKS of K.
// Loads wait in registers for AHEAD steps, or with none only for the current step's arithmetic. With
// two BUFFERS a step needs one barrier. 2:4 weights are expanded on their way into the tile.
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
    var fetched: Fetched;
#for l in WEIGHT_LOADS
#for s in SIDES
    fetched.weights[$s][$l] = read_weights_$s(job, spot($l, TILE_UNITS).x, chunk + spot($l, TILE_UNITS).y);
#end
#end
#for l in A_LOADS
    fetched.a[$l] = read_a(job, spot($l, TILE_CHUNKS).x, chunk + spot($l, TILE_CHUNKS).y);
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
        put(buffer, spot($l, TILE_CHUNKS).x, spot($l, TILE_CHUNKS).y, fetched.a[$l]);
    }
#end
}

// Zeros what lies past the job's end. Without RAGGED, K is a whole number of the loop's turns.
fn trim(job: Job, chunk: u32, buffer: u32) {
#if RAGGED
    if chunk + TILE_CHUNKS > job.end {
        workgroupBarrier();
        for (var index = thread; index < TILE_ROWS * TILE_CHUNKS; index += THREADS) {
            if chunk + index % TILE_CHUNKS >= job.end {
                put(buffer, index / TILE_CHUNKS, index % TILE_CHUNKS, vec4(0u));
            }
        }
    }
#end
}

// Multiplies the tile in `buffer`, and returns the buffer that is then free.
fn consume(buffer: u32) -> u32 {
    accumulate(buffer);
    if BUFFERS == 1u {
        workgroupBarrier();
    }
    return (buffer + 1u) % BUFFERS;
}

fn multiply(job: Job) {
    if job.start >= job.end {
        return;
    }
    var buffer = 0u;
#if AHEAD
#for d in AHEAD
    var fetched_$d = fetch(job, job.start + $d * TILE_CHUNKS);
#end
    for (var chunk = job.start; chunk < job.end; chunk += AHEAD * TILE_CHUNKS) {
#for d in AHEAD
        stash(fetched_$d, chunk + $d * TILE_CHUNKS, buffer);
        trim(job, chunk + $d * TILE_CHUNKS, buffer);
        workgroupBarrier();
        fetched_$d = fetch(job, chunk + (AHEAD + $d) * TILE_CHUNKS);
        buffer = consume(buffer);
#end
    }
#else
    stash(fetch(job, job.start), job.start, buffer);
    for (var chunk = job.start; chunk < job.end; chunk += TILE_CHUNKS) {
        trim(job, chunk, buffer);
        workgroupBarrier();
        let fetched = fetch(job, chunk + TILE_CHUNKS);
        buffer = consume(buffer);
        stash(fetched, chunk + TILE_CHUNKS, buffer);
    }
#end
}
