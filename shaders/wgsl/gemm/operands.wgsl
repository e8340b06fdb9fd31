// Which tile a workgroup computes, and how it reads A and the weights: as rows of chunks along K.
// A unit of weights is one load's worth, and stands for UNIT_CHUNKS dense chunks. Rows outside the
// job repeat its last one, since a branch around a load would keep the next from starting.
//
// A place along K is a pair of chunks to add: one that all threads share, and the thread's own. The
// first is a multiple of a power of two above the second, so their addresses add too, and a loop
// works out the thread's part only once.
//
// With LOOSE_A or LOOSE_WEIGHTS, that factor has any strides, and a chunk is gathered by elements.
//
// A compiler moves loads of read-only memory down to their use, past any barrier, which undoes a
// prefetch. PINNED declares the factors writable to stop that.

#include gemm/params
#include gemm/epilogue

struct Job {
    batch: u32,
    part: u32,
    row: u32,
    column: u32,
    // The chunks of K.
    start: u32,
    end: u32,
}

// Tiles run down a band of rows before they move right, so those in flight share their operands.
const BAND = 16u;

fn jobs() -> u32 {
    return p.batches * p.splits * p.tiles_m * p.tiles_n;
}

fn job_of(group: u32) -> Job {
    // One row of tiles needs none of the divisions, which a short job would notice.
    let chunks = (p.k + CHUNK - 1u) / CHUNK;
    if jobs() == p.tiles_n {
        return Job(0u, 0u, 0u, group * TILE_N, 0u, chunks);
    }
    let tiles = p.tiles_m * p.tiles_n;
    let band = group % tiles / (BAND * p.tiles_n);
    let in_band = group % tiles % (BAND * p.tiles_n);
    let height = min(BAND, p.tiles_m - band * BAND);
    let part = group / tiles % p.splits;
    let start = part * p.split_chunks;
    return Job(
        group / tiles / p.splits,
        part,
        (band * BAND + in_band % height) * TILE_M,
        in_band / height * TILE_N,
        start,
        min(start + p.split_chunks, chunks),
    );
}

// A chunk as loaded by elements. Joining them would wait for the loads, so that is left until its use.
struct Loose {
    words: array<RawWord, CHUNK>,
    first: u32,
    stride: u32,
    // The last element that lies within K.
    last: u32,
}

fn loose_at(placement: vec4<u32>, batch: u32, row: u32, chunk: u32) -> Loose {
    let first = index_of(placement, batch, row, chunk * CHUNK);
    return Loose(array<RawWord, CHUNK>(), first, placement.w, p.k - 1u - chunk * CHUNK);
}

fn word_of(loose: Loose, element: u32) -> u32 {
    return (loose.first + min(element, loose.last) * loose.stride) / PER_WORD;
}

fn joined(loose: Loose) -> vec4<u32> {
    var chunk = vec4(0u);
#for e in CHUNK
    chunk |= placed(select(vec2(0u), bits_of(loose.words[$e], loose.first + $e * loose.stride), $e <= loose.last), $e);
#end
    return chunk;
}

#if LOOSE_A
alias AWord = RawWord;
alias AChunk = Loose;

fn a_chunk(read: AChunk) -> vec4<u32> {
    return joined(read);
}
#else
alias AWord = vec4<u32>;
alias AChunk = vec4<u32>;

fn a_chunk(read: AChunk) -> vec4<u32> {
    return read;
}
#end

#if PINNED
@group(0) @binding(1) var<storage, read_write> a: array<AWord>;
#else
@group(0) @binding(1) var<storage, read> a: array<AWord>;
#end

fn read_a(job: Job, tile_row: u32, at: vec2<u32>) -> AChunk {
    let row = min(job.row + tile_row, p.m - 1u);
#if LOOSE_A
    var loose = loose_at(p.a, job.batch, row, at.x + at.y);
#for e in CHUNK
    loose.words[$e] = a[word_of(loose, $e)];
#end
    return loose;
#else
    return a[index_of(p.a, job.batch, row, 0u) + at.y + at.x];
#end
}

#if SPARSE
#include sparse24/storage

alias WeightsWord = vec4<u32>;

struct Unit {
    kept: vec4<u32>,
    // The whole word that has this unit's masks.
    masks: u32,
}

// `chunk` is the one that the unit was read for.
fn dense_chunks(unit: Unit, chunk: u32) -> array<vec4<u32>, 2> {
    return expand(unit.kept, unit_masks(unit.masks, chunk / 2u));
}
#elif LOOSE_WEIGHTS
alias WeightsWord = RawWord;
alias Unit = Loose;

fn dense_chunks(unit: Unit, chunk: u32) -> array<vec4<u32>, 1> {
    return array(joined(unit));
}
#else
alias WeightsWord = vec4<u32>;
alias Unit = vec4<u32>;

fn dense_chunks(unit: Unit, chunk: u32) -> array<Unit, 1> {
    return array(unit);
}
#end

#for s in SIDES
#if PINNED
@group(0) @binding(2 + $s) var<storage, read_write> weights_$s: array<WeightsWord>;
#else
@group(0) @binding(2 + $s) var<storage, read> weights_$s: array<WeightsWord>;
#end

fn read_weights_$s(job: Job, tile_row: u32, at: vec2<u32>) -> Unit {
    let row = min(job.column + tile_row, p.n - 1u);
    let start = index_of(p.weights_$s, job.batch, row, 0u);
#if SPARSE
    let unit = at / 2u;
    let masks = vec2(start, 0u) + mask_place(unit.y / WORD_UNITS) + mask_place(unit.x / WORD_UNITS);
    let kept = start + unit_chunk(unit.y) + (unit_chunk(unit.x) - unit_chunk(0u));
    return Unit(weights_$s[kept], weights_$s[masks.x][masks.y]);
#elif LOOSE_WEIGHTS
    var loose = loose_at(p.weights_$s, job.batch, row, at.x + at.y);
#for e in CHUNK
    loose.words[$e] = weights_$s[word_of(loose, $e)];
#end
    return loose;
#else
    return weights_$s[start + at.y + at.x];
#end
}
#end
