// Which entries stay, and where they go. BY_PLACE, MASKED and BY_VALUE turn on the filters. With
// WRITES an entry is stored if it falls in the bound window of the result, its column too unless
// REFILLS is set.

#include common/entry
#include common/element
#include spgemm/arithmetic

const NO_COLUMN = 0xffffffffu;

// Every `Params` has one of these, as `sink`.
struct Sink {
    window_start: u32,
    window_len: u32,
    // The diagonal's column in the panel's first row.
    diagonal: u32,
    // The bits SKIP_DIAGONAL and UPPER_TRIANGLE.
    places: u32,
    least_magnitude: vec2<u32>,
    least_rank: vec2<u32>,
    // The panel's first row in the mask's offsets, and the bound window of its columns.
    mask_row: u32,
    mask_start: u32,
    mask_end: u32,
}

const SKIP_DIAGONAL = 1u;
const UPPER_TRIANGLE = 2u;

#if F16
const INFINITY = vec2(0x7c00u, 0u);
#elif BF16
const INFINITY = vec2(0x7f80u, 0u);
#else
const INFINITY = REAL_INFINITY;
#end

// `schedule::rank_key`.
fn rank_key(bits: vec2<u32>, by_magnitude: bool) -> vec2<u32> {
    let nan = exceeds(magnitude(bits), INFINITY);
    let size = select(magnitude(bits), INFINITY + vec2(1u, 0u), nan);
#if F64
    let zero = vec2(0u, 0x80000000u);
#else
    let zero = magnitude(vec2(0xffffffffu, 0u)) + vec2(1u, 0u);
#end
    let below = zero - size - vec2(0u, u32(zero.x < size.x));
    return select(select(zero | size, below, !nan && any(bits != size)), size, by_magnitude);
}

#if MASKED
@group(0) @binding(9) var<storage, read> mask_offsets: array<vec2<u32>>;
@group(0) @binding(10) var<storage, read> mask_columns: array<u32>;

fn in_mask(row: u32, column: u32) -> bool {
    var low = max(mask_offsets[p.sink.mask_row + row].x, p.sink.mask_start);
    var high = min(mask_offsets[p.sink.mask_row + row + 1u].x, p.sink.mask_end);
    while low < high {
        let middle = low + (high - low) / 2u;
        let found = mask_columns[middle - p.sink.mask_start];
        if found == column {
            return true;
        }
        if found < column { low = middle + 1u; } else { high = middle; }
    }
    return false;
}
#end

fn place_is_kept(row: u32, column: u32) -> bool {
#if BY_PLACE
    let diagonal = p.sink.diagonal + row;
    let fails = select(0u, SKIP_DIAGONAL, column == diagonal) | select(0u, UPPER_TRIANGLE, column < diagonal);
    if (fails & p.sink.places) != 0u {
        return false;
    }
#end
#if PROBES
    return true;
#elif MASKED
    return in_mask(row, column);
#else
    return true;
#end
}

fn value_is_kept(value: Real) -> bool {
#if BY_VALUE
    let bits = rounded_bits(value);
    return !exceeds(p.sink.least_magnitude, magnitude(bits)) && !exceeds(p.sink.least_rank, rank_key(bits, false));
#else
    return true;
#end
}

#if WRITES
#include common/store

#if REFILLS
fn store_column(index: u32, column: u32) {}
#else
@group(0) @binding(7) var<storage, read_write> out_columns: array<u32>;

fn store_column(index: u32, column: u32) {
    out_columns[index] = column;
}
#end

fn emit(place: u32, column: u32, value: Real) {
    let index = place - p.sink.window_start;
    if index < p.sink.window_len {
        store_column(index, column);
        store(index, value);
    }
}
#else
fn emit(place: u32, column: u32, value: Real) {}
#end
