// Copies each row's K highest entries to the result. A workgroup takes one row: it finds the K-th
// highest key a byte at a time, from histograms, and then copies in column order. With LISTED
// it takes one span of a list instead.

#include spgemm/result
#include common/team

struct Params {
    groups: u32,
    k: u32,
    by_magnitude: u32,
    first_row: u32,
    // Where the first row is in `kept_offsets`, and where it starts in the panel's entries.
    first_kept: u32,
    first_entry: u32,
    // Longer rows are left to a list.
    most_entries: u32,
    @align(16) sink: Sink,
}

@group(0) @binding(2) var<storage, read> columns: array<u32>;
@group(0) @binding(3) var<storage, read> values: array<RawWord>;

struct Span {
    start: u32,
    end: u32,
    // Where the first entry that is kept goes.
    place: u32,
}

#if LISTED
@group(0) @binding(1) var<storage, read> spans: array<Span>;

fn span_of(group: u32) -> Span {
    return spans[group];
}
#else
@group(0) @binding(1) var<storage, read> offsets: array<u32>;
@group(0) @binding(4) var<storage, read> kept_offsets: array<vec2<u32>>;

fn span_of(group: u32) -> Span {
    let start = offsets[p.first_row + group] - p.first_entry;
    let end = offsets[p.first_row + group + 1u] - p.first_entry;
    return Span(start, select(end, start, end - start > p.most_entries), kept_offsets[p.first_kept + group].x);
}
#end

// The least key that stays, and how many of the entries that have it do.
struct Cut {
    key: vec2<u32>,
    ties: u32,
}

// Highest byte first.
var<workgroup> histogram: array<atomic<u32>, THREADS>;
var<workgroup> shared_cut: Cut;

fn key_of(entry: u32) -> vec2<u32> {
    return rank_key(bits_of(values[entry / PER_WORD], entry), p.by_magnitude != 0u);
}

fn find_cut(start: u32, end: u32) -> Cut {
    var cut = Cut(vec2(0u), p.k);
    var known = vec2(0u);
    for (var left = 16u / CHUNK; left > 0u; left--) {
        let word = (left - 1u) / 4u;
        let shift = (left - 1u) % 4u * 8u;
        atomicStore(&histogram[thread], 0u);
        workgroupBarrier();
        for (var entry = start + thread; entry < end; entry += THREADS) {
            let key = key_of(entry);
            if all((key & known) == cut.key) {
                atomicAdd(&histogram[255u - ((key[word] >> shift) & 255u)], 1u);
            }
        }
        workgroupBarrier();
        let count = atomicLoad(&histogram[thread]);
        let higher = team_prefix(count).before;
        if higher < cut.ties && cut.ties <= higher + count {
            cut.key[word] |= (255u - thread) << shift;
            shared_cut = Cut(cut.key, cut.ties - higher);
        }
        cut = workgroupUniformLoad(&shared_cut);
        known[word] |= 255u << shift;
    }
    return cut;
}

fn run(group: u32) {
    let span = span_of(group);
    let start = span.start;
    let end = span.end;
    var cut = Cut(vec2(0u), p.k);
    if end - start > p.k {
        cut = find_cut(start, end);
    }
    let first = span.place - p.sink.window_start;
    var passed = vec2(0u);
    for (var batch = start; batch < end; batch += THREADS) {
        let entry = min(batch + thread, end - 1u);
        let above = batch + thread < end && exceeds(key_of(entry), cut.key);
        let tied = batch + thread < end && all(key_of(entry) == cut.key);
        // One scan counts both kinds, in the two halves of a word.
        let prefix = team_prefix(u32(above) | (u32(tied) << 16u));
        let before = passed + vec2(prefix.before & 0xffffu, prefix.before >> 16u);
        if above || (tied && before.y < cut.ties) {
            let index = first + before.x + min(before.y, cut.ties);
            store_column(index, columns[entry]);
            store_bits(index, bits_of(values[entry / PER_WORD], entry));
        }
        passed += vec2(prefix.total & 0xffffu, prefix.total >> 16u);
    }
}
