// Prunes and packs. A thread takes 32 columns of a row: one word of masks and its units.
// The ranking is by magnitude unless SCALES, SCORES, MASK or UNCHANGED is set.

#include common/entry
#include common/element
#include sparse24/storage

struct Params {
    groups: u32,
    rows: u32,
    columns: u32,
    dense: vec4<u32>,
    guide: vec4<u32>,
    packed: vec4<u32>,
}

@group(0) @binding(1) var<storage, read> dense: array<RawWord>;
#if MASK
@group(0) @binding(2) var<storage, read> guide: array<RawWord>;
#else
@group(0) @binding(2) var<storage, read> guide: array<u32>;
#end
@group(0) @binding(3) var<storage, read_write> packed_rows: array<u32>;

struct Candidate {
    bits: vec2<u32>,
    rank: vec2<u32>,
}

const HIGHEST = vec2(0xffffffffu);

// Padding ranks 0, and so loses to every real position by rank or by index.
fn candidate(row: u32, column: u32) -> Candidate {
    if column >= p.columns {
        return Candidate();
    }
    let index = index_of(p.dense, 0u, row, column);
    let bits = bits_of(dense[index / PER_WORD], index);
    let place = index_of(p.guide, 0u, row, column);
#if SCALES
    let scaled = from_bits(bits) * Real(bitcast<f32>(guide[place]));
    return Candidate(bits, select(real_bits(scaled) & REAL_MAGNITUDE, HIGHEST, is_nan(scaled)));
#elif SCORES
    let size = guide[place] & 0x7fffffffu;
    let rank = select(0x80000000u + size, 0x80000000u - size, guide[place] != size);
    return Candidate(bits, select(vec2(rank, 0u), HIGHEST, size > 0x7f800000u));
#elif MASK
    let chosen = any(magnitude(bits_of(guide[place / PER_WORD], place)) != vec2(0u));
    return Candidate(select(vec2(0u), bits, chosen), vec2(u32(chosen), 0u));
#else
    return Candidate(bits, magnitude(bits));
#end
}

fn best_two(group: array<Candidate, 4>) -> u32 {
    var mask = 0u;
#for i in 0 1 2 3
    var ahead_$i = 0u;
#for j in 0 1 2 3
    ahead_$i += u32(select(exceeds(group[$j].rank, group[$i].rank), !exceeds(group[$i].rank, group[$j].rank), $j < $i));
#end
    mask |= u32(ahead_$i < 2u) << $i;
#end
    return mask;
}

fn run(group: u32) {
    let words = (p.columns + 31u) / 32u;
    let row = (group * THREADS + thread) / words;
    let word = (group * THREADS + thread) % words;
    if row >= p.rows {
        return;
    }
    let start = index_of(p.packed, 0u, row, 0u);
    let mask_index = (start + mask_place(word).x) * 4u + mask_place(word).y;
    var masks = 0u;
    for (var unit = 0u; unit < WORD_UNITS; unit++) {
        var kept = vec4(0u);
        for (var slot = 0u; slot < CHUNK; slot += 2u) {
            let offset = (unit * CHUNK + slot) * 2u;
            let column = word * 32u + offset;
            if column >= p.columns {
                break;
            }
            var four: array<Candidate, 4>;
#for i in 0 1 2 3
            four[$i] = candidate(row, column + $i);
#end
#if UNCHANGED
            let mask = (packed_rows[mask_index] >> offset) & 15u;
#else
            let mask = best_two(four);
#end
            masks |= mask << offset;
            kept |= placed(four[firstTrailingBit(mask)].bits, slot);
            kept |= placed(four[firstLeadingBit(mask)].bits, slot + 1u);
        }
#for i in 0 1 2 3
        packed_rows[(start + unit_chunk(word * WORD_UNITS + unit)) * 4u + $i] = kept[$i];
#end
    }
    packed_rows[mask_index] = masks;
}
