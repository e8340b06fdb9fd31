// Where entries go. With WRITES they are stored, if they fall in the bound window of the result.
// With FILTERS those below the drop tolerance are neither stored nor counted.

#include common/entry
#include common/element

const NO_COLUMN = 0xffffffffu;

fn is_kept(value: Real) -> bool {
#if FILTERS
    return !exceeds(p.least_kept, magnitude(rounded_bits(value)));
#else
    return true;
#end
}

#if WRITES
#include common/store

@group(0) @binding(7) var<storage, read_write> out_columns: array<u32>;

fn emit(place: u32, column: u32, value: Real) {
    let index = place - p.window_start;
    if index < p.window_len {
        out_columns[index] = column;
        store(index, value);
    }
}
#else
fn emit(place: u32, column: u32, value: Real) {}
#end
