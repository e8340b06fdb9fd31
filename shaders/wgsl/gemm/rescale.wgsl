// Copies rows of bf16 as f16, for matrix units that take nothing else. Each row is scaled by the power
// of two that puts its greatest element in f16's top binade. That is exact for elements down to 2^-32
// of the greatest, and a row that loses a bit is flagged. A team of `p.lanes` threads takes a row.

#include common/entry
#include common/element
#include sparse24/storage

struct Params {
    groups: u32,
    batches: u32,
    rows: u32,
    chunks: u32,
    lanes: u32,
    // Where the first row's top goes, and how far apart the batches' are.
    first_top: u32,
    batch_tops: u32,
    // Whether the rows are of 2:4 weights, whose masks stay as they are.
    sparse: u32,
    source: vec4<u32>,
}

@group(0) @binding(1) var<storage, read> source: array<vec4<u32>>;
@group(0) @binding(2) var<storage, read_write> copy: array<vec4<u32>>;
// As `gemm/rescaled.wgsl` reads them.
@group(0) @binding(3) var<storage, read_write> tops: array<u32>;

const INEXACT = 0xffu;

var<workgroup> team_tops: array<atomic<u32>, THREADS>;
var<private> exact = true;

fn holds_values(chunk: u32) -> bool {
    return p.sparse == 0u || chunk % (BLOCK_UNITS + 2u) >= 2u;
}

// The elements in the low halves of `words`.
fn rescaled(words: vec4<u32>, top: u32) -> vec4<u32> {
    let size = words & vec4(0x7fffu);
    let below = top - (size >> vec4(7u));
    let significand = ((size & vec4(0x7fu)) << vec4(3u)) | vec4(0x400u);
    let shift = clamp(below, vec4(29u), vec4(40u)) - 29u;
    let loses = (((significand >> shift) << shift) != significand) | (size < vec4(0x80u));
    exact = exact && !any(loses & (size != vec4(0u)));
    let half = (significand >> shift) + ((29u - min(below, vec4(29u))) << vec4(10u));
    return (words & vec4(0x8000u)) | select(half, vec4(0u), size == vec4(0u));
}

fn run(group: u32) {
    let team = thread / p.lanes;
    let id = group * (THREADS / p.lanes) + team;
    let start = index_of(p.source, id / p.rows, id % p.rows, 0u);
    let chunks = select(0u, p.chunks, id < p.batches * p.rows);
    atomicStore(&team_tops[thread], 0u);
    workgroupBarrier();
    var most = vec4(0u);
    for (var chunk = thread % p.lanes; chunk < chunks; chunk += p.lanes) {
        let words = select(vec4(0u), source[start + chunk], holds_values(chunk));
        most = max(most, max(words << vec4(1u), words << vec4(17u)));
    }
    atomicMax(&team_tops[team], max(max(most.x, most.y), max(most.z, most.w)) >> 24u);
    workgroupBarrier();
    let top = atomicLoad(&team_tops[team]);
    for (var chunk = thread % p.lanes; chunk < chunks; chunk += p.lanes) {
        var words = source[start + chunk];
        if holds_values(chunk) {
            words = rescaled(words, top) | (rescaled(words >> vec4(16u), top) << vec4(16u));
        }
        copy[id * p.chunks + chunk] = words;
    }
    if !exact {
        atomicStore(&team_tops[team], INEXACT);
    }
    workgroupBarrier();
    if thread % p.lanes == 0u && chunks != 0u {
        tops[p.first_top + id / p.rows * p.batch_tops + id % p.rows] = atomicLoad(&team_tops[team]);
    }
}
