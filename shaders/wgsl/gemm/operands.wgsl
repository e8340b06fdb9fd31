// Which tile a workgroup computes, and how it reads A and the weights: as rows of chunks along K.
// A unit of weights is one load's worth, and stands for UNIT_CHUNKS dense chunks. Reads outside the
// job repeat its last row or chunk, since a branch around a load would keep the next from starting.

#include gemm/params
#include gemm/epilogue

// A compiler moves loads of read-only memory down to their use, past any barrier, which undoes a
// prefetch. PINNED declares the operands writable to stop that.
#if PINNED
@group(0) @binding(1) var<storage, read_write> a: array<vec4<u32>>;
#else
@group(0) @binding(1) var<storage, read> a: array<vec4<u32>>;
#end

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

fn job_of(group: u32) -> Job {
    // One row of tiles needs none of the divisions, which a short job would notice.
    if p.groups == p.tiles_n {
        return Job(0u, 0u, 0u, group * TILE_N, 0u, p.chunks);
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
        min(start + p.split_chunks, p.chunks),
    );
}

fn read_a(job: Job, row: u32, chunk: u32) -> vec4<u32> {
    return a[index_of(p.a, job.batch, min(job.row + row, p.m - 1u), 0u) + min(chunk, job.end - 1u)];
}

#if SPARSE
#include sparse24/storage

struct Unit {
    kept: vec4<u32>,
    // The whole word that has this unit's masks.
    masks: u32,
}

// `chunk` is the one that the unit was read for.
fn dense_chunks(unit: Unit, chunk: u32) -> array<vec4<u32>, 2> {
    return expand(unit.kept, unit_masks(unit.masks, chunk / 2u));
}
#else
alias Unit = vec4<u32>;

fn dense_chunks(unit: Unit, chunk: u32) -> array<Unit, 1> {
    return array<Unit, 1>(unit);
}
#end

#for s in SIDES
#if PINNED
@group(0) @binding(2 + $s) var<storage, read_write> weights_$s: array<vec4<u32>>;
#else
@group(0) @binding(2 + $s) var<storage, read> weights_$s: array<vec4<u32>>;
#end

fn read_weights_$s(job: Job, row: u32, chunk: u32) -> Unit {
    let start = index_of(p.weights_$s, job.batch, min(job.column + row, p.n - 1u), 0u);
    let unit = min(chunk, job.end - 1u) / UNIT_CHUNKS;
#if SPARSE
    let place = mask_place(unit / WORD_UNITS);
    return Unit(weights_$s[start + unit_chunk(unit)], weights_$s[start + place.x][place.y]);
#else
    return weights_$s[start + unit];
#end
}
#end
