// Adds the partial sums of a split K in a fixed order, and applies the epilogue. A thread takes four
// columns.

#include gemm/params
#include gemm/epilogue

@group(0) @binding(1) var<storage, read> partials: array<Sums>;

fn run(group: u32) {
    let id = group * THREADS + thread;
    let quads = (p.n + 3u) / 4u;
    let column = id % quads * 4u;
    let row = id / quads % p.m;
    let batch = id / quads / p.m;
    if batch >= p.batches {
        return;
    }
    let terms = read_terms(batch, row, column);
    var sums = Sums();
    for (var part = 0u; part < p.parts; part++) {
#for s in SIDES
        sums[$s] += partials[partial_index(part, batch, row, column)][$s];
#end
    }
    finish(0u, batch, row, column, sums, terms);
}
