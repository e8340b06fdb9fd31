//! The conformance suite reaches only the best instruction set's 2:4 kernels. These reach them all.

use bytemuck::{cast_slice, pod_read_unaligned};
use sparsefuse_core::ops::{Placement, Sparse24Ops};
use sparsefuse_core::{DType, Element, with_element};
use sparsefuse_ops_sparse::reference;

use super::{allocate, panels};
use crate::Cpu;
use crate::gemm::KernelSet;
use crate::simd::Grid;

const SHAPES: [[usize; 2]; 5] = [[1, 1], [3, 7], [16, 128], [21, 131], [40, 270]];

/// Any bits, with signalling NaNs among them, and enough repeats and zeros to make ties.
fn weights<T: Element>(count: usize) -> Vec<T> {
    let mut state = 0x9E37_79B9_7F4A_7C15u64;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let bits = (state ^ state >> 32).to_le_bytes();
        let common = [0.0, -0.0, 1.0, -1.0, f64::NEG_INFINITY].get((state >> 61) as usize);
        common.map_or(pod_read_unaligned(&bits[..size_of::<T>()]), |&value| T::from_f64(value))
    };
    (0..count).map(next).collect()
}

fn grid<T>(memory: *const T, [row, column]: [usize; 2]) -> Grid {
    Grid::new(memory, Placement { offset: 0, batch: 0, row, column })
}

fn bits<T: Element>(values: &[T]) -> &[u8] {
    cast_slice(values)
}

fn check<T: Element>(set: &KernelSet, shape @ [n, k]: [usize; 2]) {
    let (device, dense) = (Cpu::new(), weights::<T>(n * k));
    let expected = reference::prune24(&dense, shape).unwrap();
    let pruned = reference::decompress24(&expected);
    let transposed: Vec<T> = (0..n * k).map(|index| dense[index % n * k + index / n]).collect();
    let crowded = |(row, values): (usize, &[T])| {
        let present =
            |group: &[T]| group.iter().filter(|value| value.magnitude_bits() != 0).count();
        values.chunks(4).position(|group| present(group) > 2).map(|group| [row, group])
    };

    for (source, strides) in [(&dense, [k, 1]), (&transposed, [1, n])] {
        let mut packed = allocate::<T>(&device, shape).unwrap();
        let mut expanded = vec![T::from_f64(7.0); n * k];
        // SAFETY: each vector holds `shape` under its strides.
        let found = unsafe {
            panels::prune(set, grid(source.as_ptr(), strides), &mut packed.0);
            panels::expand(set, &packed.0, grid(expanded.as_mut_ptr(), [k, 1]));
            panels::find_crowded(set, grid(source.as_ptr(), strides), shape)
        };
        let (values, metadata) = device.unpack_exchange::<T>(&packed).unwrap();
        assert_eq!((bits(&values), &*metadata), (bits(expected.values()), expected.metadata()));
        assert_eq!(bits(&expanded), bits(&pruned));
        assert_eq!(found, dense.chunks(k).enumerate().find_map(crowded));
    }

    let mut late = pruned;
    late[n * k - k.min(7)..].fill(T::from_f64(1.0));
    // SAFETY: the vector holds `shape`.
    let found = unsafe { panels::find_crowded(set, grid(late.as_ptr(), [k, 1]), shape) };
    assert_eq!(found, late.chunks(k).enumerate().find_map(crowded));
}

#[test]
fn every_instruction_set_prunes_expands_and_searches_like_the_reference() {
    for set in DType::ALL.into_iter().flat_map(KernelSet::supported) {
        for shape in SHAPES {
            with_element!(set.dtype, T => check::<T>(set, shape));
        }
    }
}
