//! The short sort: a bitonic network over up to 16 vectors of 32-bit keys, then a split of the sorted
//! keys into each column's first product and its repeats. No branch depends on a key.

/// Defines `sort_short` from the operations on one vector. `select` takes a mask from `greater`;
/// `compress` moves the lanes whose bits are set to the front; `shift_in` moves every lane up by one
/// and takes lane 0 from the end of another vector.
macro_rules! bitonic_sort {
    (
        features: $features:literal, vector: [$vector:ty; $lanes:literal], splat: $splat:expr,
        add: $add:expr, sub: $sub:expr, and: $and:expr, or: $or:expr,
        shift_left: $shift_left:expr, shift_right: $shift_right:expr, min: $min:expr, max: $max:expr,
        permute: $permute:expr, greater: $greater:expr, select: $select:expr,
        equal_bits: $equal_bits:expr, compress: $compress:expr, shift_in: $shift_in:expr,
    ) => {
        use $crate::spgemm::simd::{MAX_SHORT_SORT, ShortRows, Sorted, place_bits};

        const LANES: usize = $lanes;

        #[target_feature(enable = $features)]
        pub(super) fn sort_short(rows: ShortRows, mut sorted: Sorted) -> usize {
            let (mut listed, mut entries) = (0, 0);
            for length in rows.lengths {
                let columns = rows.columns[listed..].first_chunk().expect("the list has slack");
                let len = *length as usize;
                let row = ShortRow { columns, len, listed, first_column: rows.first_column };
                entries = match len.div_ceil(LANES) {
                    0 => entries,
                    1 => sort_row::<1>(row, entries, &mut sorted),
                    2 => sort_row::<2>(row, entries, &mut sorted),
                    3 | 4 => sort_row::<4>(row, entries, &mut sorted),
                    5 | 6 => sort_row::<6>(row, entries, &mut sorted),
                    7 | 8 => sort_row::<8>(row, entries, &mut sorted),
                    9..=12 => sort_row::<12>(row, entries, &mut sorted),
                    _ => sort_row::<16>(row, entries, &mut sorted),
                };
                (listed, *length) = (listed + len, entries as u32);
            }
            entries
        }

        struct ShortRow<'a> {
            columns: &'a [u32; MAX_SHORT_SORT],
            len: usize,
            /// How many products the rows before it have.
            listed: usize,
            first_column: u32,
        }

        /// Sorts a row of at most `N` vectors. `entries` counts those before it; the result, with it.
        #[target_feature(enable = $features)]
        #[inline]
        fn sort_row<const N: usize>(
            row: ShortRow,
            mut entries: usize,
            sorted: &mut Sorted,
        ) -> usize {
            let bits = place_bits(row.len);
            let (shift, first_column) = ($splat(bits as i32), $splat(row.first_column as i32));
            let (len, listed) = ($splat(row.len as i32), $splat(row.listed as i32));
            let mut keys = [$splat(-1); N];
            for (index, key) in keys.iter_mut().enumerate() {
                let columns = bytemuck::cast(row.columns.as_chunks::<LANES>().0[index]);
                let places = lanes(|lane| index * LANES + lane);
                let unsorted = $or($shift_left($sub(columns, first_column), shift), places);
                *key = sort_vector($select($greater(len, places), *key, unsorted));
            }
            merge::<N, 1>(&mut keys);
            merge::<N, 2>(&mut keys);
            merge::<N, 4>(&mut keys);
            merge::<N, 8>(&mut keys);

            let mut before = $splat(-1);
            for (index, &key) in keys.iter().enumerate() {
                let done = (index * LANES).min(row.len);
                let present = (1 << (row.len - done).min(LANES)) - 1;
                let columns = $add($shift_right(key, shift), first_column);
                let places = $add($and(key, $splat((1 << bits) - 1)), listed);
                let ranks = $add(lanes(|lane| index * LANES + lane), listed);
                let repeated: u32 = $equal_bits(columns, $shift_in(columns, before));
                let new = !repeated & present;
                let repeats = $or($shift_left(ranks, $splat(16)), places);
                store(sorted.columns, entries, $compress(columns, new));
                store(sorted.firsts, entries, $compress(places, new));
                store(sorted.repeats, row.listed + done - entries, $compress(repeats, repeated));
                (before, entries) = (columns, entries + new.count_ones() as usize);
            }
            entries
        }

        #[inline(always)]
        fn lanes(value: impl Fn(usize) -> usize) -> $vector {
            let mut lanes = [0; LANES];
            for (index, lane) in lanes.iter_mut().enumerate() {
                *lane = value(index) as u32;
            }
            bytemuck::cast(lanes)
        }

        #[inline(always)]
        fn store(values: &mut [u32], start: usize, vector: $vector) {
            values[start..][..LANES].copy_from_slice(&bytemuck::cast::<_, [u32; LANES]>(vector));
        }

        /// Orders each pair of lanes `i` and `i ^ DISTANCE`.
        #[target_feature(enable = $features)]
        #[inline]
        fn order<const DISTANCE: usize>(keys: $vector) -> $vector {
            if DISTANCE >= LANES {
                return keys;
            }
            let partners = lanes(|lane| lane ^ DISTANCE);
            let others = $permute(keys, partners);
            $select($greater(lanes(|lane| lane), partners), $min(keys, others), $max(keys, others))
        }

        #[target_feature(enable = $features)]
        #[inline]
        fn sort_vector(keys: $vector) -> $vector {
            let fours = order::<1>(order::<3>(order::<1>(keys)));
            let eights = order::<1>(order::<2>(order::<7>(fours)));
            if LANES == 8 {
                eights
            } else {
                order::<1>(order::<2>(order::<4>(order::<15>(eights))))
            }
        }

        /// Merges sorted runs of `RUN` vectors in pairs. Vectors past `N` count as infinite.
        #[target_feature(enable = $features)]
        #[inline]
        fn merge<const N: usize, const RUN: usize>(keys: &mut [$vector; N]) {
            if RUN >= N {
                return;
            }
            let backwards = lanes(|lane| LANES - 1 - lane);
            for low in 0..N {
                let high = low ^ (2 * RUN - 1);
                if low < high && high < N {
                    let reversed = $permute(keys[high], backwards);
                    keys[high] = $permute($max(keys[low], reversed), backwards);
                    keys[low] = $min(keys[low], reversed);
                }
            }
            for distance in [RUN / 2, RUN / 4, RUN / 8] {
                for low in 0..N {
                    let high = low ^ distance;
                    if low < high && high < N {
                        (keys[low], keys[high]) =
                            ($min(keys[low], keys[high]), $max(keys[low], keys[high]));
                    }
                }
            }
            for vector in keys {
                *vector = order::<1>(order::<2>(order::<4>(order::<8>(*vector))));
            }
        }
    };
}
pub(super) use bitonic_sort;
