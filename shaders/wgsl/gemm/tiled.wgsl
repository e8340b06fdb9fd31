// Register tiles, for any element type and adapter. The staged tile is widened and K-major. A thread
// keeps ROW_QUADS × COLUMN_QUADS blocks of 4 × 4 sums, spread across the tile, and 32 neighbouring
// threads form a 4 × 8 patch so that their reads are broadcasts.

#include gemm/stage

const PITCH = TILE_ROWS + PADDING;
const THREADS_M = TILE_M / (4u * ROW_QUADS);
const THREADS_N = TILE_N / (4u * COLUMN_QUADS);

var<workgroup> tile: array<Real, BUFFERS * TILE_K * PITCH>;
var<private> sums: array<array<array<Sums, COLUMN_QUADS>, 4>, ROW_QUADS>;

fn put(buffer: u32, row: u32, chunk: u32, bits: vec4<u32>) {
    let values = widen_chunk(bits);
#for e in CHUNK
    tile[(buffer * TILE_K + chunk * CHUNK + $e) * PITCH + row] = values[$e];
#end
}

fn first_row(quad: u32) -> u32 {
    return 4u * (quad * THREADS_M + thread / 8u % 4u + thread / (4u * THREADS_N) * 4u);
}

fn first_column(quad: u32) -> u32 {
    return 4u * (quad * THREADS_N + thread % 8u + thread / 32u % (THREADS_N / 8u) * 8u);
}

fn tile_quad(start: u32) -> vec4<Real> {
    return vec4(tile[start], tile[start + 1u], tile[start + 2u], tile[start + 3u]);
}

fn add_outer_product(start: u32) {
#for j in COLUMN_QUADS
#for s in SIDES
    let weights_$j_$s = tile_quad(start + TILE_M + $s * TILE_N + first_column($j));
#end
#end
#for i in ROW_QUADS
    let a_$i = tile_quad(start + first_row($i));
#for r in 0 1 2 3
#for j in COLUMN_QUADS
#for s in SIDES
    sums[$i][$r][$j][$s] = fma(vec4(a_$i[$r]), weights_$j_$s, sums[$i][$r][$j][$s]);
#end
#end
#end
#end
}

fn accumulate(buffer: u32) {
    for (var k = 0u; k < TILE_K; k += UNROLL) {
#for u in UNROLL
        add_outer_product((buffer * TILE_K + k + $u) * PITCH);
#end
    }
}

// A switch keeps the sums in registers, where an index that varies would move them to memory.
fn sums_of(line: u32) -> array<Sums, COLUMN_QUADS> {
    switch line {
#for i in ROW_QUADS
#for r in 0 1 2 3
        case $i * 4 + $r: { return sums[$i][$r]; }
#end
#end
        default: { return sums[0][0]; }
    }
}

fn run(group: u32) {
    let job = job_of(group);
    multiply(job);
    for (var line = 0u; line < 4u * ROW_QUADS; line++) {
        let row = job.row + first_row(line / 4u) + line % 4u;
#for j in COLUMN_QUADS
        let terms_$j = read_terms(job.batch, row, job.column + first_column($j));
#end
        let line_sums = sums_of(line);
#for j in COLUMN_QUADS
        finish(job.part, job.batch, row, job.column + first_column($j), line_sums[$j], terms_$j);
#end
    }
}
