// Cooperative matrices: f16 fragments of SIDE × SIDE, summed in f32. WARPS_M × WARPS_N subgroups
// share a tile, each with FRAGMENTS_M × FRAGMENTS_N sums, and WARPS_K such sets divide each step's K.
// A fragment's lanes are opaque, so the sums pass through workgroup memory to reach the epilogue.

enable f16;
enable wgpu_cooperative_matrix;
// The only branches around fragments are on the subgroup's index, which its lanes agree on.
diagnostic(off, derivative_uniformity);

#include gemm/stage

#if SIDE_16
alias Left = coop_mat16x16<f16, A>;
alias Right = coop_mat16x16<f16, B>;
alias Sum = coop_mat16x16<f32, C>;
#else
alias Left = coop_mat8x8<f16, A>;
alias Right = coop_mat8x8<f16, B>;
alias Sum = coop_mat8x8<f32, C>;
#end

const WARPS = WARPS_M * WARPS_N * WARPS_K;
// In fours of f16. One chunk of padding spreads a fragment's rows over the banks.
const PITCH = 2u * TILE_CHUNKS + 2u;
const SIDE_QUADS = SIDE / 4u;
const FRAGMENT_QUADS = SIDE * SIDE_QUADS;

var<workgroup> tile: array<vec4<f16>, BUFFERS * TILE_ROWS * PITCH>;
var<workgroup> landed: array<vec4<f32>, WARPS * FRAGMENT_QUADS>;

#for i in FRAGMENTS_M
#for j in FRAGMENTS_N
#for s in SIDES
var<private> sum_$i_$j_$s: Sum;
#end
#end
#end

// THREADS suits the adapter's widest subgroups. With narrower ones, those left over only load.
fn multiplies() -> bool {
    return FIXED_SUBGROUPS == 1u || subgroup < WARPS;
}

// Any order of K will do if both operands have it. This one has neighbouring threads store side by side.
fn put(buffer: u32, row: u32, chunk: u32, bits: vec4<u32>) {
    let start = (buffer * TILE_ROWS + row) * PITCH;
    let place = chunk % UNIT_CHUNKS * TILE_UNITS + chunk / UNIT_CHUNKS;
    tile[start + 2u * place] = bitcast<vec4<f16>>(bits.xy);
    tile[start + 2u * place + 1u] = bitcast<vec4<f16>>(bits.zw);
}

fn accumulate(buffer: u32) {
    if !multiplies() {
        return;
    }
    let start = buffer * TILE_ROWS * PITCH + subgroup / (WARPS_M * WARPS_N) % WARPS_K * SIDE_QUADS;
    let left = start + subgroup / WARPS_N % WARPS_M * SIDE * PITCH;
    let right = start + (TILE_M + subgroup % WARPS_N * SIDE) * PITCH;
#for k in FRAGMENTS_K
    {
        let k = $k * WARPS_K * SIDE_QUADS;
#for j in FRAGMENTS_N
#for s in SIDES
        let right_$j_$s = coopLoad<Right>(&tile[right + k + ($s * TILE_N + $j * WARPS_N * SIDE) * PITCH], PITCH);
#end
#end
#for i in FRAGMENTS_M
        let left_$i = coopLoadT<Left>(&tile[left + k + $i * WARPS_M * SIDE * PITCH], PITCH);
#for j in FRAGMENTS_N
#for s in SIDES
        sum_$i_$j_$s = coopMultiplyAdd(left_$i, right_$j_$s, sum_$i_$j_$s);
#end
#end
#end
    }
#end
}

// Stores one fragment of each subgroup. A switch keeps the sums in registers.
fn land(fragment: u32, side: u32) {
    workgroupBarrier();
    if multiplies() {
        let start = subgroup * FRAGMENT_QUADS;
        switch fragment * SIDES + side {
#for i in FRAGMENTS_M
#for j in FRAGMENTS_N
#for s in SIDES
            case ($i * FRAGMENTS_N + $j) * SIDES + $s: { coopStoreT(sum_$i_$j_$s, &landed[start], SIDE_QUADS); }
#end
#end
#end
            default: {}
        }
    }
    workgroupBarrier();
}

const LANDED_QUADS = WARPS_M * WARPS_N * FRAGMENT_QUADS;
// Where K is divided, the threads outnumber a fragment's quads, and finish several fragments at once.
const TOGETHER = min(max(THREADS / LANDED_QUADS, 1u), FRAGMENTS_M * FRAGMENTS_N);

// The row and column in the output of a quad, which counts from those of fragment `first`.
fn place_of(job: Job, first: u32, quad: u32) -> vec2<u32> {
    let fragment = first + quad / LANDED_QUADS;
    let owner = quad % LANDED_QUADS / FRAGMENT_QUADS;
    let row = (fragment / FRAGMENTS_N * WARPS_M + owner / WARPS_N) * SIDE + quad / SIDE_QUADS % SIDE;
    let column = (fragment % FRAGMENTS_N * WARPS_N + owner % WARPS_N) * SIDE + quad % SIDE_QUADS * 4u;
    return vec2(select(job.row + row, p.m, quad >= TOGETHER * LANDED_QUADS || row >= TILE_M), job.column + column);
}

fn fragment_terms(job: Job, fragment: u32) -> array<Terms, THREAD_QUADS> {
    var terms: array<Terms, THREAD_QUADS>;
#for q in THREAD_QUADS
    let at_$q = place_of(job, fragment, $q * THREADS + thread);
    terms[$q] = read_terms(job.batch, at_$q.x, at_$q.y);
#end
    return terms;
}

fn finish_fragment(job: Job, fragment: u32, terms: array<Terms, THREAD_QUADS>) {
    var sums = array<Sums, THREAD_QUADS>();
#for s in SIDES
    for (var turn = 0u; turn < TOGETHER; turn++) {
        land(fragment + turn, $s);
        if TOGETHER == 1u || thread / LANDED_QUADS == turn {
#for q in THREAD_QUADS
#for k in WARPS_K
            sums[$q][$s] += landed[$k * LANDED_QUADS + ($q * THREADS + thread) % LANDED_QUADS];
#end
#end
        }
    }
#end
#for q in THREAD_QUADS
    let at_$q = place_of(job, fragment, $q * THREADS + thread);
    finish(job.part, job.batch, at_$q.x, at_$q.y, sums[$q], terms[$q]);
#end
}

fn run(group: u32) {
    let job = job_of(group);
    // Terms load a fragment before their use, so that arithmetic hides the wait.
    var terms = fragment_terms(job, 0u);
    multiply(job);
    for (var fragment = 0u; fragment < FRAGMENTS_M * FRAGMENTS_N; fragment += TOGETHER) {
        let next = fragment_terms(job, fragment + TOGETHER);
        finish_fragment(job, fragment, terms);
        terms = next;
    }
}
