// The main loop of the kernels that stage tiles in workgroup memory. A step is TILE_CHUNKS of K.
// With two BUFFERS a step needs one barrier. 2:4 weights are expanded on their way into the tile.
//
// NVIDIA's compiler waits for every load at the end of a loop's turn. So a turn is AHEAD steps, and
// the loads for all of the next turn start before its first barrier. With an AHEAD of 0, a step
// loads the next one's just before its arithmetic.
//
// The kernel defines `put(buffer, row, chunk, bits)` and `accumulate(buffer)`. The tile's rows are
// those of A, and then each side's weights.

#include gemm/operands

const TILE_ROWS = TILE_M + SIDES * TILE_N;
const TILE_UNITS = TILE_CHUNKS / UNIT_CHUNKS;

struct Fetched {
    a: array<AChunk, A_LOADS>,
    weights: array<array<Unit, WEIGHT_LOADS>, SIDES>,
}

// The row and the place in it of this thread's load. Neighbouring threads read neighbouring memory,
// which for a transposed factor is across the rows.
fn spot(load: u32, rows: u32, per_row: u32, loose: u32, placement: vec4<u32>) -> vec2<u32> {
    let index = load * THREADS + thread;
    let along = vec2(load * (THREADS / per_row) + thread / per_row, thread % per_row);
    let across = loose == 1u && placement.z != 0u && placement.z < placement.w;
    return select(along, vec2(index % rows, index / rows % per_row), across);
}

// The row and chunk of a load.
fn weights_spot(load: u32) -> vec2<u32> {
    return spot(load, TILE_N, TILE_UNITS, LOOSE_WEIGHTS, p.weights_0) * vec2(1u, UNIT_CHUNKS);
}

// In the order that the weights' chunks are put: each unit's first, and then each one's second.
fn a_spot(load: u32) -> vec2<u32> {
    let at = spot(load, TILE_M, TILE_CHUNKS, LOOSE_A, p.a);
    return vec2(at.x, at.y % TILE_UNITS * UNIT_CHUNKS + at.y / TILE_UNITS);
}

fn is_needed(load: u32, loads: u32) -> bool {
    return (load + 1u) * THREADS <= loads || load * THREADS + thread < loads;
}

// Where to read a step's chunk `own`. Past the job's end, anywhere within it.
fn within(job: Job, step: u32, own: u32) -> vec2<u32> {
#if RAGGED
    return vec2(0u, min(step + own, job.end - 1u));
#else
    return vec2(min(step, job.end - TILE_CHUNKS), own);
#end
}

fn fetch(job: Job, chunk: u32) -> Fetched {
    var fetched: Fetched;
#for l in WEIGHT_LOADS
#for s in SIDES
    fetched.weights[$s][$l] = read_weights_$s(job, weights_spot($l).x, within(job, chunk, weights_spot($l).y));
#end
#end
#for l in A_LOADS
    fetched.a[$l] = read_a(job, a_spot($l).x, within(job, chunk, a_spot($l).y));
#end
    return fetched;
}

#if AHEAD
fn fetch_turn(job: Job, chunk: u32) -> array<Fetched, AHEAD> {
    return array(
#for d in AHEAD
        fetch(job, chunk + $d * TILE_CHUNKS),
#end
    );
}
#end

fn stash(fetched: Fetched, chunk: u32, buffer: u32) {
#for l in WEIGHT_LOADS
    if is_needed($l, TILE_N * TILE_UNITS) {
        let at = weights_spot($l);
#for s in SIDES
        let dense_$s = dense_chunks(fetched.weights[$s][$l], chunk + at.y);
#for h in UNIT_CHUNKS
        put(buffer, TILE_M + $s * TILE_N + at.x, at.y + $h, dense_$s[$h]);
#end
#end
    }
#end
#for l in A_LOADS
    if is_needed($l, TILE_M * TILE_CHUNKS) {
        put(buffer, a_spot($l).x, a_spot($l).y, a_chunk(fetched.a[$l]));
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
    var next = fetch_turn(job, job.start);
    for (var chunk = job.start; chunk < job.end; chunk += AHEAD * TILE_CHUNKS) {
        let fetched = next;
#for d in AHEAD
        stash(fetched[$d], chunk + $d * TILE_CHUNKS, buffer);
        trim(job, chunk + $d * TILE_CHUNKS, buffer);
        if $d == 0 {
            next = fetch_turn(job, chunk + AHEAD * TILE_CHUNKS);
        }
        workgroupBarrier();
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
