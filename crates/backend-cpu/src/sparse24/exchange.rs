//! Conversion between one packed panel and its rows in the exchange format.

use super::Chunk;
use crate::simd::LINE;

const GROUPS_PER_WORD: usize = 8;

/// Fills `panel` from rows of `groups` groups, whose values have `SIZE` bytes.
pub fn import<const SIZE: usize>(
    paired: bool,
    groups: usize,
    values: &[u8],
    metadata: &[u32],
    panel: &mut [u8],
) {
    let layout = Chunk { size: SIZE, paired };
    panel.fill(0);
    let rows =
        values.chunks(2 * groups * SIZE).zip(metadata.chunks(groups.div_ceil(GROUPS_PER_WORD)));
    for (row, (values, metadata)) in rows.enumerate() {
        for (group, pair) in values.chunks_exact(2 * SIZE).enumerate() {
            let mask = metadata[group / GROUPS_PER_WORD] >> (group % GROUPS_PER_WORD * 4) & 0xF;
            layout.set_mask(panel, row, group, mask);
            for (kept, value) in pair.chunks_exact(SIZE).enumerate() {
                panel[layout.values_of(group) + layout.value_of(row, kept)..][..SIZE]
                    .copy_from_slice(value);
            }
        }
    }
}

/// The inverse of [`import`], into metadata that starts as zeros.
pub fn export<const SIZE: usize>(
    paired: bool,
    groups: usize,
    values: &mut [u8],
    metadata: &mut [u32],
    panel: &[u8],
) {
    let layout = Chunk { size: SIZE, paired };
    let rows = values
        .chunks_mut(2 * groups * SIZE)
        .zip(metadata.chunks_mut(groups.div_ceil(GROUPS_PER_WORD)));
    for (row, (values, metadata)) in rows.enumerate() {
        for (group, pair) in values.chunks_exact_mut(2 * SIZE).enumerate() {
            let [first, second] = layout.positions(panel, row, group);
            let mask: u32 = 1 << first | 1 << second;
            metadata[group / GROUPS_PER_WORD] |= mask << (group % GROUPS_PER_WORD * 4);
            for (kept, value) in pair.chunks_exact_mut(SIZE).enumerate() {
                value.copy_from_slice(
                    &panel[layout.values_of(group) + layout.value_of(row, kept)..][..SIZE],
                );
            }
        }
    }
}

/// Fills `dense` with whole groups of one row of the panel.
pub fn expand_row<const SIZE: usize>(paired: bool, panel: &[u8], row: usize, dense: &mut [u8]) {
    let layout = Chunk { size: SIZE, paired };
    let (groups, _) = dense.as_chunks_mut::<SIZE>().0.as_chunks_mut::<4>();
    for (chunk, groups) in panel.chunks(layout.bytes()).zip(groups.chunks_mut(layout.groups())) {
        let mut word = [0; 8];
        word[..layout.word_bytes()]
            .copy_from_slice(&chunk[row * layout.word_bytes()..][..layout.word_bytes()]);
        let mut positions = u64::from_le_bytes(word);
        let places = [0, 1].map(|kept| layout.value_of(row, kept) / SIZE % (2 * layout.rows()));
        for (group, values) in
            groups.iter_mut().zip(chunk[LINE..].chunks_exact(layout.group_bytes()))
        {
            *group = [[0; SIZE]; 4];
            for place in places {
                group[positions as usize % 4] = values.as_chunks::<SIZE>().0[place];
                positions >>= 2;
            }
        }
    }
}
