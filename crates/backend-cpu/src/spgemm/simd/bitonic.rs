//! The short sort: a bitonic network over up to 16 vectors of 32-bit keys, then a split of the sorted
//! keys into each column's first product and its repeats. No branch depends on a key.
//!
//! The network for one vector is a single chain of dependent steps, so tiny rows are sorted in groups,
//! with the row's number in the top bits of each key.

/// Defines `sort_short` from the operations on one vector. `widen` takes a byte for each lane; `select` takes
/// a mask from `greater`; `compress` moves the lanes whose bits are set to the front; `shift_in`
/// moves every lane up by one and takes lane 0 from the end of another vector.
macro_rules! bitonic_sort {
    (
        features: $features:literal, vector: [$vector:ty; $lanes:literal], splat: $splat:expr,
        add: $add:expr, sub: $sub:expr, and: $and:expr, or: $or:expr,
        shift_left: $shift_left:expr, shift_right: $shift_right:expr, min: $min:expr, max: $max:expr,
        widen: $widen:expr, permute: $permute:expr, greater: $greater:expr, select: $select:expr,
        equal_bits: $equal_bits:expr, compress: $compress:expr, shift_in: $shift_in:expr,
    ) => {
        use $crate::spgemm::simd::{MAX_SHORT_SORT, ShortRows, Sorted, place_bits};

        const LANES: usize = $lanes;
        /// The products of a group, and the most that a row may have to start one.
        const GROUP: usize = 4 * LANES;
        const TINY: u32 = $lanes;

        #[target_feature(enable = $features)]
        pub(super) fn sort_short(rows: ShortRows, mut sorted: Sorted) -> usize {
            let ShortRows { columns, lengths, first_column, width } = rows;
            let column_bits = (width as u64).next_power_of_two().ilog2();
            let group_rows =
                ((1u64 << 32 >> column_bits) / GROUP as u64).min(GROUP as u64) as usize;
            let mut tags = [0; 2 * GROUP];
            let (mut row, mut listed, mut entries) = (0, 0, 0);
            while let Some(&length) = lengths.get(row) {
                if length == 0 {
                    (lengths[row], row) = (entries as u32, row + 1);
                    continue;
                }
                let columns = columns[listed..].first_chunk().expect("the list has slack");
                let mut run =
                    Run { columns, len: length as usize, listed, first_column, tags: None };
                if length <= TINY && group_rows >= 4 {
                    let (first, mut len) = (row, 0);
                    for &length in lengths[first..].iter().take(group_rows) {
                        if len + length as usize > GROUP {
                            break;
                        }
                        tags[len..len + GROUP].fill((row - first) as u8);
                        (row, len) = (row + 1, len + length as usize);
                    }
                    (run.len, run.tags) = (len, Some((&tags, column_bits)));
                    let (after, new) = sort_run::<4>(run, entries, &mut sorted);
                    let mut end = 0;
                    for length in &mut lengths[first..row] {
                        end += *length;
                        *length = entries as u32 + new.unbounded_shl(64 - end).count_ones();
                    }
                    (listed, entries) = (listed + len, after);
                    continue;
                }
                (entries, _) = match run.len.div_ceil(LANES) {
                    1 => sort_run::<1>(run, entries, &mut sorted),
                    2 => sort_run::<2>(run, entries, &mut sorted),
                    3 | 4 => sort_run::<4>(run, entries, &mut sorted),
                    5 | 6 => sort_run::<6>(run, entries, &mut sorted),
                    7 | 8 => sort_run::<8>(run, entries, &mut sorted),
                    9..=12 => sort_run::<12>(run, entries, &mut sorted),
                    _ => sort_run::<16>(run, entries, &mut sorted),
                };
                lengths[row] = entries as u32;
                (row, listed) = (row + 1, listed + length as usize);
            }
            entries
        }

        /// Products that are sorted together: a row, or a group of them.
        struct Run<'a> {
            columns: &'a [u32; MAX_SHORT_SORT],
            len: usize,
            /// How many products are listed before it.
            listed: usize,
            first_column: u32,
            /// In a group, each product's row, and the bits of a column.
            tags: Option<(&'a [u8; 2 * GROUP], u32)>,
        }

        /// Sorts at most `N` vectors of products, which follow `entries` entries. Returns the new number
        /// of entries, and a bit for each of the first 64 ranks that starts one.
        #[target_feature(enable = $features)]
        #[inline]
        fn sort_run<const N: usize>(
            run: Run,
            mut entries: usize,
            sorted: &mut Sorted,
        ) -> (usize, u64) {
            let bits = place_bits(run.len);
            let (shift, first_column) = ($splat(bits as i32), $splat(run.first_column as i32));
            let (len, listed) = ($splat(run.len as i32), $splat(run.listed as i32));
            let untagged = $splat(run.tags.map_or(-1, |(_, column_bits)| (1 << column_bits) - 1));
            let mut keys = [$splat(-1); N];
            for (index, key) in keys.iter_mut().enumerate() {
                let columns = bytemuck::cast(run.columns.as_chunks::<LANES>().0[index]);
                let mut columns = $sub(columns, first_column);
                if let Some((tags, column_bits)) = run.tags {
                    let tags = $widen(tags.as_chunks::<LANES>().0[index]);
                    columns = $or(columns, $shift_left(tags, $splat(column_bits as i32)));
                }
                let places = lanes(|lane| index * LANES + lane);
                let unsorted = $or($shift_left(columns, shift), places);
                *key = sort_vector($select($greater(len, places), *key, unsorted));
            }
            merge::<N, 1>(&mut keys);
            merge::<N, 2>(&mut keys);
            merge::<N, 4>(&mut keys);
            merge::<N, 8>(&mut keys);

            let (mut before, mut all_new) = ($splat(-1), 0);
            for (index, &key) in keys.iter().enumerate() {
                let done = (index * LANES).min(run.len);
                let present = (1 << (run.len - done).min(LANES)) - 1;
                let tagged = $shift_right(key, shift);
                let columns = $add($and(tagged, untagged), first_column);
                let places = $add($and(key, $splat((1 << bits) - 1)), listed);
                let ranks = $add(lanes(|lane| index * LANES + lane), listed);
                let repeated: u32 = $equal_bits(tagged, $shift_in(tagged, before));
                let new = !repeated & present;
                let repeats = $or($shift_left(ranks, $splat(16)), places);
                store(sorted.columns, entries, $compress(columns, new));
                store(sorted.firsts, entries, $compress(places, new));
                store(sorted.repeats, run.listed + done - entries, $compress(repeats, repeated));
                all_new |= u64::from(new).unbounded_shl((index * LANES) as u32);
                (before, entries) = (tagged, entries + new.count_ones() as usize);
            }
            (entries, all_new)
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
