// Giant rows, whose products are spread over the whole device. Each row has a slot in device memory
// for every column of B, or for every entry of its mask, in windows of WINDOW slots.

#include spgemm/result
#include spgemm/task
#include spgemm/fixed_point

struct Params {
    groups: u32,
    // The batch of rows that has slots.
    first_giant: u32,
    end_giant: u32,
    // The entries of earlier panels.
    base: u32,
    sink: Sink,
}

struct Giant {
    // `low` and `high` are the first and last column, or entry of the mask.
    task: Task,
    // The tiles of THREADS entries, and the windows, in the rows before it.
    first_tile: u32,
    first_window: u32,
}

// The last holds only the totals.
@group(0) @binding(1) var<storage, read> giants: array<Giant>;

// A slot's first word is 0 until a product falls in it. With SUMS it is their greatest exponent, and
// the sum follows.
#if SUMS
const SLOT_WORDS = 1u + SUM_WORDS;
#else
const SLOT_WORDS = 1u;
#end

#for part in tile window
fn owner_of_$part(number: u32) -> Giant {
    var low = p.first_giant;
    var high = p.end_giant;
    while high - low > 1u {
        let middle = (low + high) / 2u;
        if giants[middle].first_$part <= number { low = middle; } else { high = middle; }
    }
    return giants[low];
}
#end
