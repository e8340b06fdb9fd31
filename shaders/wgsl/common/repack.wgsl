// Copies elements under any strides into rows of whole chunks, padded with zeros. A thread fills
// one chunk. Neighbouring threads cover `p.run` chunks of a row and then the next row, so that a
// transposed source is read in whole sectors too.

#include common/entry
#include common/element

struct Params {
    groups: u32,
    batches: u32,
    rows: u32,
    columns: u32,
    run: u32,
    runs: u32,
    // The elements of the first chunk that an earlier dispatch filled.
    lead: u32,
    source: vec4<u32>,
    packed: vec4<u32>,
}

@group(0) @binding(1) var<storage, read> source: array<RawWord>;
@group(0) @binding(2) var<storage, read_write> packed_rows: array<vec4<u32>>;

fn run(group: u32) {
    let id = group * THREADS + thread;
    let row = id / p.run % p.rows;
    let outer = id / p.run / p.rows;
    let chunk = outer % p.runs * p.run + id % p.run;
    let batch = outer / p.runs;
    if batch >= p.batches || chunk * CHUNK >= p.lead + p.columns {
        return;
    }
    let place = index_of(p.packed, batch, row, chunk);
    var bits = vec4(0u);
    if chunk == 0u && p.lead != 0u {
        bits = packed_rows[place];
    }
#for e in CHUNK
    let column_$e = chunk * CHUNK + $e - p.lead;
    if column_$e < p.columns {
        let index = index_of(p.source, batch, row, column_$e);
        bits |= placed(bits_of(source[index / PER_WORD], index), $e);
    }
#end
    packed_rows[place] = bits;
}
