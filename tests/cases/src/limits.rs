//! A result that 32 bits cannot index, and a device whose memory is full.

use sparsefuse_core::{Backend, Error, Result, f16};
use sparsefuse_ops_gemm::MatmulExt;
use sparsefuse_ops_sparse::{Csr, CsrMatrix, Sparse24Ext, SpgemmExt};

use crate::Report;

fn factor(index: usize) -> f16 {
    f16::from_f32((1 + index % 43) as f32)
}

/// A column and a row of `n` small integers, whose products are exact in f16.
fn outer_factors<D: Backend>(device: &D, n: usize) -> Result<[Csr<f16, D>; 2]> {
    let values = (0..n).map(factor).collect();
    let column = CsrMatrix::new([n, 1], (0..=n as u64).collect(), vec![0; n], values)?;
    Ok([device.upload_csr(&column)?, device.upload_csr(&column.transpose()?)?])
}

fn is_outer_row<D: Backend>(product: &Csr<f16, D>, row: usize) -> Result<bool> {
    let (device, n) = (product.device(), product.shape()[0]);
    let entries = row * n..(row + 1) * n;
    let ends = device.read::<u64>(product.offsets(), row..row + 2)?;
    let columns = device.read::<u32>(product.columns(), entries.clone())?;
    let values = device.read::<f16>(product.values(), entries.clone())?;
    Ok(*ends == [entries.start as u64, entries.end as u64]
        && columns.iter().copied().eq(0..n as u32)
        && values.iter().copied().eq((0..n).map(|column| factor(row) * factor(column))))
}

/// The result takes 26 GB.
pub fn result_past_2_32<D: Backend>(device: &D, report: &mut Report) -> Result<()> {
    const N: usize = 66_000;
    let [column, row] = outer_factors(device, N)?;
    let product = device.spgemm(&column, &row).run()?;
    report.expect(product.nnz() == N * N, format_args!("{} entries are {N}²", product.nnz()));
    // The rows in which the entries, or their bytes, pass 2³¹ and 2³².
    let crossings = (29..=32).flat_map(|bit| [(1 << bit) / N, (1 << bit) / N + 1]);
    for row in (0..N).step_by(997).chain(crossings).chain([N - 1]) {
        report.expect(is_outer_row(&product, row)?, format_args!("row {row} is right"));
    }
    Ok(())
}

/// Fills the device, expects each product to say so, frees it, and expects right results.
pub fn exhausted<D: Backend>(device: &D, report: &mut Report) -> Result<()> {
    const N: usize = 8192;
    const LEAST_PIECE: usize = 16 << 20;
    const OVERCOMMITTED: usize = 1 << 40;
    let (x, w) = (device.upload(&vec![f16::ONE; 4 * N], [N, 4])?, device.zeros::<f16>([N, N])?);
    let [column, row] = outer_factors(device, N)?;
    let dense = || {
        let product = device.matmul(&x, x.t()).run()?;
        Ok(device.read::<f16>(product.memory(), N * N - 1..N * N)?[0].to_f32() == 4.0)
    };
    let pruned = || Ok(device.prune24(&w).run()?.shape() == [N, N]);
    let sparse = || is_outer_row(&device.spgemm(&column, &row).run()?, N - 1);
    let calls: [(&str, &dyn Fn() -> Result<bool>); 3] =
        [("matmul", &dense), ("prune24", &pruned), ("spgemm", &sparse)];

    for _ in 0..2 {
        let (mut ballast, mut piece, mut total) = (Vec::new(), 1 << 33, 0);
        while piece >= LEAST_PIECE {
            match device.allocate::<u32>(piece / 4) {
                Ok(buffer) => {
                    ballast.push(buffer);
                    total += piece;
                }
                Err(Error::OutOfMemory { .. }) => piece /= 2,
                Err(error) => return Err(error),
            }
            if total > OVERCOMMITTED {
                return Err(Error::Unsupported("memory has no end; set `ulimit -v`".into()));
            }
        }
        for (name, call) in calls {
            let result = call();
            let refused = matches!(result, Err(Error::OutOfMemory { .. }));
            report.expect(refused, format_args!("{name} on a full device, {result:?}, is refused"));
        }
        drop(ballast);
        for (name, call) in calls {
            let result = call();
            report.expect(
                result == Ok(true),
                format_args!("{name} afterwards, {result:?}, is right"),
            );
        }
    }
    Ok(())
}
