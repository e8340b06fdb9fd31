// Which tile a workgroup computes, and how it reads A and the weights: as rows of chunks along K.
// A unit of weights is one load's worth, and stands for UNIT_CHUNKS dense chunks. Reads outside the
// job give zeros.

#include gemm/params
#include gemm/epilogue

@group(0) @binding(1) var<storage, read> a: array<vec4<u32>>;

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
    var bits = vec4(0u);
    if job.row + row < p.m && chunk < job.end {
        bits = a[index_of(p.a, job.batch, job.row + row, 0u) + chunk];
    }
    return bits;
}

#if SPARSE
#include sparse24/storage

struct Unit {
    kept: vec4<u32>,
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
@group(0) @binding(2 + $s) var<storage, read> weights_$s: array<vec4<u32>>;

fn read_weights_$s(job: Job, row: u32, chunk: u32) -> Unit {
    var unit = Unit();
    if job.column + row < p.n && chunk < job.end {
        let start = index_of(p.weights[$s], job.batch, job.column + row, 0u);
#if SPARSE
        let place = mask_place(chunk / 2u / WORD_UNITS);
        unit = Unit(weights_$s[start + unit_chunk(chunk / 2u)], weights_$s[start + place.x][place.y]);
#else
        unit = weights_$s[start + chunk];
#end
    }
    return unit;
}
#end
