// Expands entries of A into products. Each step reads one window of an operand, and the host repeats
// it for every window, so operands may be larger than a binding.
//
// READ_A fetches each entry's column and value, READ_OFFSETS finds its row of B, and the last step
// gives a thread to each product.

#include common/entry
#include common/element
#include spgemm/arithmetic
#include spgemm/esc_item

struct Params {
    groups: u32,
    count: u32,
    window_start: u32,
    window_len: u32,
    first_run: u32,
    runs: u32,
    // The low word of the first product's number, and where that product goes.
    first_product: u32,
    first_item: u32,
}

// The products of one entry of A.
struct Run {
    inner: u32,
    b_start: u32,
    scale: Real,
}

@group(0) @binding(1) var<storage, read_write> runs: array<Run>;
@group(0) @binding(6) var<storage, read_write> items: array<Item>;

#if READ_A
// Each run's index in A, and its row.
@group(0) @binding(2) var<storage, read> entries: array<vec2<u32>>;
@group(0) @binding(3) var<storage, read> columns: array<u32>;
@group(0) @binding(4) var<storage, read> values: array<Word>;

fn visit(id: u32) {
    let index = entries[id].x - p.window_start;
    if index < p.window_len {
        runs[id] = Run(columns[index], 0u, element_of(values[index / PER_WORD], index));
    }
}
#elif READ_OFFSETS
@group(0) @binding(2) var<storage, read> offsets: array<vec2<u32>>;
@group(0) @binding(3) var<storage, read_write> lengths: array<u32>;

fn visit(id: u32) {
    let index = runs[id].inner - p.window_start;
    if index < p.window_len {
        runs[id].b_start = offsets[index].x;
        lengths[id] = offsets[index + 1u].x - offsets[index].x;
    }
}
#else
@group(0) @binding(2) var<storage, read> entries: array<vec2<u32>>;
@group(0) @binding(3) var<storage, read> columns: array<u32>;
@group(0) @binding(4) var<storage, read> values: array<Word>;
// The low word of the number of products before each run.
@group(0) @binding(5) var<storage, read> starts: array<vec2<u32>>;

fn visit(id: u32) {
    // The first run may start before the first product, and no other does.
    var low = p.first_run;
    var high = p.first_run + p.runs;
    while high - low > 1u {
        let middle = (low + high) / 2u;
        if starts[middle].x - p.first_product <= id { low = middle; } else { high = middle; }
    }
    let index = runs[low].b_start + p.first_product + id - starts[low].x - p.window_start;
    if index < p.window_len {
        let value = multiply(runs[low].scale, element_of(values[index / PER_WORD], index));
        items[p.first_item + id] = Item(columns[index], entries[low].y, value);
    }
}
#end

fn run(group: u32) {
    if group * THREADS + thread < p.count {
        visit(group * THREADS + thread);
    }
}
