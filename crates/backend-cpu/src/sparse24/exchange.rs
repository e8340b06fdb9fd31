//! Conversion between one packed panel and its rows in the exchange format.

use super::Chunk;

const GROUPS_PER_WORD: usize = 8;

/// The lowest bit of each nibble.
const ONES: u32 = 0x1111_1111;

/// Eight masks as pairs of positions, the first lowest. An unused nibble stays 0.
fn to_positions(masks: u32) -> u32 {
    let [b0, b1, b2, b3] = [0, 1, 2, 3].map(|bit| masks >> bit & ONES);
    let first = (b1 & !b0) | (b2 & b3) << 1;
    let second = (b3 | b0 & b1) | (b2 | b3) << 1;
    first | second << 2
}

/// The inverse of [`to_positions`], for nibbles that are used.
fn to_masks(positions: u32) -> u32 {
    let [f0, f1, s0, s1] = [0, 1, 2, 3].map(|bit| positions >> bit & ONES);
    (ONES ^ (f0 | f1)) | (f0 | s0 & !s1) << 1 | (f1 | s1 & !s0) << 2 | (s0 & s1) << 3
}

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
    for (row, (values, metadata)) in rows.take(layout.rows()).enumerate() {
        let places = [0, 1].map(|kept| layout.value_of(row, kept));
        let words = values.chunks(GROUPS_PER_WORD * 2 * SIZE).zip(metadata);
        for (group, (values, &masks)) in (0..).step_by(GROUPS_PER_WORD).zip(words) {
            let (byte, _) = layout.nibble_of(row, group);
            panel[byte..][..4].copy_from_slice(&to_positions(masks).to_le_bytes());
            let targets = panel[layout.values_of(group)..].chunks_exact_mut(layout.group_bytes());
            let (pairs, _) = values.as_chunks::<SIZE>().0.as_chunks::<2>();
            for (pair, target) in pairs.iter().zip(targets) {
                for (value, place) in pair.iter().zip(places) {
                    target[place..][..SIZE].copy_from_slice(value);
                }
            }
        }
    }
}

/// The inverse of [`import`].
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
    for (row, (values, metadata)) in rows.take(layout.rows()).enumerate() {
        let places = [0, 1].map(|kept| layout.value_of(row, kept));
        let words = values.chunks_mut(GROUPS_PER_WORD * 2 * SIZE).zip(metadata);
        for (group, (values, masks)) in (0..).step_by(GROUPS_PER_WORD).zip(words) {
            let (byte, _) = layout.nibble_of(row, group);
            let used = u32::MAX >> (32 - 4 * (groups - group).min(GROUPS_PER_WORD));
            *masks = to_masks(bytemuck::pod_read_unaligned(&panel[byte..][..4])) & used;
            let sources = panel[layout.values_of(group)..].chunks_exact(layout.group_bytes());
            let (pairs, _) = values.as_chunks_mut::<SIZE>().0.as_chunks_mut::<2>();
            for (pair, source) in pairs.iter_mut().zip(sources) {
                for (value, place) in pair.iter_mut().zip(places) {
                    value.copy_from_slice(&source[place..][..SIZE]);
                }
            }
        }
    }
}
