//! Each crate's matrices in and out, in every layout, and which of them are borrowed.

use faer::sparse::{SparseColMat, SparseRowMat, SymbolicSparseColMat};
use faer::{Col, Mat};
use ndarray::{Array, Array2, Ix2, Ix3, ShapeBuilder, s};
use sparsefuse_backend_cpu::prelude::*;
use sparsefuse_core::Result;
use sparsefuse_interop::prelude::*;
use sparsefuse_interop::{Dense, SparseTarget};

fn value(row: usize, column: usize) -> f64 {
    (10 * row + column) as f64
}

fn borrows(dense: &Dense<f64>, first: *const f64) -> bool {
    dense.view().memory().as_ptr() == first
}

#[test]
fn ndarray_views_keep_their_elements_and_are_borrowed_unless_gapped_or_reversed() -> Result<()> {
    let (dev, array) =
        (Cpu::new(), Array::from_shape_fn((2, 3, 4), |(b, r, c)| value(3 * b + r, c)));
    let row = array.slice(s![..1, 1..2, ..]);
    for (view, borrowed) in [
        (array.view(), true),
        (array.view().permuted_axes([2, 0, 1]), true),
        (array.slice(s![1.., .., ..]), true),
        (row.broadcast((5, 2, 4)).unwrap(), true),
        (array.slice(s![.., .., 1..3]), false),
        (array.slice(s![.., ..;-1, ..]), false),
        (array.slice(s![.., .., ..;2]), false),
    ] {
        let dense = view.as_dense()?;
        assert_eq!(borrows(&dense, view.as_ptr()), borrowed, "{view:?}");
        assert_eq!(dense.upload(&dev)?.to_ndarray::<Ix3>()?, view);
    }
    assert_eq!(array.slice(s![.., 0..0, ..]).as_dense()?.upload(&dev)?.shape(), [2, 0, 4]);
    assert!(dev.zeros::<f64>([2])?.as_ndarray::<Ix2>().is_err());
    assert!(ndarray::ArrayD::<f64>::zeros(vec![1; 7]).as_dense().is_err());
    Ok(())
}

#[test]
fn ndarray_outputs_are_written_in_place() -> Result<()> {
    let a = Array2::from_shape_fn((3, 2), |(row, column)| value(row, column));
    let (dev, dense) = (Cpu::new(), a.as_dense()?);
    for mut out in [Array2::zeros((3, 3)), Array2::zeros((3, 3).f())] {
        dev.matmul(&dense, dense.view().t()).run_into(out.as_dense_mut()?)?;
        assert_eq!(out, a.dot(&a.t()));
        assert!(out.slice_mut(s![1.., 1..]).as_dense_mut().is_err());
        assert!(out.slice_mut(s![..;-1, ..]).as_dense_mut().is_err());
    }
    Ok(())
}

#[test]
fn faer_views_keep_their_elements_and_are_borrowed_unless_gapped_or_reversed() -> Result<()> {
    let (dev, full, padded) = (Cpu::new(), Mat::from_fn(8, 3, value), Mat::from_fn(5, 3, value));
    for (view, borrowed) in [
        (full.as_ref(), true),
        (full.transpose(), true),
        (full.subcols(1, 2), true),
        (padded.subcols(2, 1), true),
        (padded.as_ref(), false),
        (padded.transpose(), false),
        (full.subrows(1, 1), false),
        (full.reverse_rows(), false),
        (full.reverse_cols(), false),
    ] {
        let dense = view.as_dense()?;
        assert_eq!(borrows(&dense, view.as_ptr()), borrowed, "{view:?}");
        let tensor = dense.upload(&dev)?;
        assert!(tensor.as_faer()? == view && tensor.to_faer()? == view, "{view:?}");
    }
    assert_eq!(Mat::<f64>::zeros(0, 3).as_dense()?.upload(&dev)?.to_faer()?.shape(), (0, 3));
    assert_eq!(
        Col::from_fn(2, |row| value(row, 1)).as_dense()?.upload(&dev)?.to_vec()?,
        [1.0, 11.0]
    );
    assert_eq!(full.row(1).transpose().as_dense()?.upload(&dev)?.to_vec()?, [10.0, 11.0, 12.0]);
    Ok(())
}

#[test]
fn faer_outputs_are_written_in_place() -> Result<()> {
    for rows in [0, 5, 8] {
        let (dev, a) = (Cpu::new(), Mat::from_fn(rows, 1, value));
        let (b, mut out) = (Mat::from_fn(1, 3, value), Mat::from_fn(rows, 3, value));
        dev.matmul(&a.as_dense()?, &b.as_dense()?).add_into(out.as_dense_mut()?)?;
        let wanted = |row, column| value(row, column) + value(row, 0) * value(0, column);
        assert!(out == Mat::from_fn(rows, 3, wanted));
        assert_eq!(out.as_mut().as_dense_mut().is_ok(), rows != 5);
    }
    Ok(())
}

fn sample() -> CsrMatrix<f64> {
    CsrMatrix::from_triplets([3, 4], &[0, 0, 2, 2], &[1, 3, 0, 3], &[1.0, 2.0, 3.0, 4.0]).unwrap()
}

/// `entries` lists a matrix by the other crate's own calls.
fn round_trip<M: SparseTarget<f64> + AsSparse<f64>>(
    entries: impl Fn(&M) -> Vec<(usize, usize, f64)>,
) -> Result<()> {
    let (dev, host) = (Cpu::new(), sample());
    let (device, transpose) = (dev.upload_csr(&host)?, host.transpose()?);
    let exported: [M; 4] = [
        host.export()?,
        device.export()?,
        transpose.export_t()?,
        dev.upload_csr(&transpose)?.export_t()?,
    ];
    for theirs in exported {
        let mut listed = entries(&theirs);
        listed.sort_by_key(|&(row, column, _)| (row, column));
        assert_eq!(listed, [(0, 1, 1.0), (0, 3, 2.0), (2, 0, 3.0), (2, 3, 4.0)]);
        let arrays = theirs.as_sparse()?;
        assert_eq!(dev.transpose_csr(arrays.view()?)?.to_host()?, transpose);
        assert_eq!(arrays.into_matrix()?, host);
    }
    Ok(())
}

#[test]
fn sparse_matrices_survive_both_ways() -> Result<()> {
    macro_rules! each {
        ($($type:ty),* => $entries:expr) => { $(round_trip::<$type>($entries)?;)* };
    }
    each!(sprs::CsMat<f64>, sprs::CsMatI<f64, i32, u16> => |matrix| {
        matrix.iter().map(|(&value, (row, column))| (row as _, column as _, value)).collect()
    });
    each!(SparseColMat<usize, f64>, SparseRowMat<u32, f64> => |matrix| {
        matrix.triplet_iter().map(|entry| (entry.row, entry.col, *entry.val)).collect()
    });
    each!(nalgebra_sparse::CsrMatrix<f64>, nalgebra_sparse::CscMatrix<f64> => |matrix| {
        matrix.triplet_iter().map(|(row, column, &value)| (row, column, value)).collect()
    });
    Ok(())
}

#[test]
fn a_slice_of_sprs_rows_starts_at_zero() -> Result<()> {
    let whole: sprs::CsMat<f64> = sample().export()?;
    let last = whole.slice_outer(2..).as_sparse()?.into_matrix()?;
    assert_eq!(last.into_parts(), (vec![0, 2], vec![0, 3], vec![3.0, 4.0]));
    Ok(())
}

#[test]
fn faer_columns_may_have_room_or_be_unsorted() -> Result<()> {
    let pattern = SymbolicSparseColMat::<u32>::new_unsorted_checked(
        3,
        2,
        vec![0, 3, 4],
        Some(vec![2, 1]),
        vec![2, 0, 0, 1],
    );
    let theirs = SparseColMat::new(pattern, vec![1.0, 2.0, f64::NAN, 3.0]);
    assert!(theirs.as_sparse()?.view().is_err());
    let wanted = CsrMatrix::from_triplets([3, 2], &[2, 0, 1], &[0, 0, 1], &[1.0, 2.0, 3.0])?;
    assert_eq!(theirs.as_sparse()?.into_matrix()?, wanted);
    Ok(())
}

#[test]
fn extents_past_an_index_type_are_errors() -> Result<()> {
    let wide = |width: usize| CsrMatrix::from_triplets([1, width], &[0], &[width - 1], &[1.0]);
    assert!(wide(1 << 17)?.export::<sprs::CsMatI<f64, u16>>().is_err());
    assert!(wide(1 << 31)?.export::<SparseRowMat<u32, f64>>().is_err());
    let theirs = sprs::CsMat::new((1, 1 << 33), vec![0, 1], vec![1 << 32], vec![1.0]);
    assert!(theirs.as_sparse()?.view().is_err() && theirs.as_sparse()?.into_matrix().is_err());
    Ok(())
}
