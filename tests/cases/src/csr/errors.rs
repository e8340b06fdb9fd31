//! Calls that must be refused.

use sparsefuse_core::{Backend, Element, Result};
use sparsefuse_ops_sparse::{CsrExt, SpgemmExt};

use crate::report::Report;
use crate::spgemm::matrices::Sparse;

pub fn check<T: Element, D: Backend>(device: &D, report: &mut Report) -> Result<()> {
    let matrix = |columns: [usize; 2]| {
        device.upload_csr(&Sparse::from_rows(3, columns.map(|column| vec![column])).typed::<T>()?)
    };
    let zeros = |shape: &[usize]| device.zeros::<T>(shape);
    let (a, mut elsewhere) = (matrix([0, 1])?, matrix([0, 2])?);
    let (x, short, mut out) = (zeros(&[3, 4])?, zeros(&[2])?, zeros(&[2, 4])?);
    let product = || device.spmm(&a, &x);

    report.expect_invalid(device.spmm(&a, &short).run(), "x", "[3] or [3, N]");
    report.expect_invalid(device.spmm(&a, &zeros(&[1, 3, 4])?).run(), "x", "[1, 3, 4]");
    report.expect_invalid(device.spmm(a.t(), &x).run(), "x", "[2] or [2, N]");
    report.expect_invalid(product().bias(&short).run(), "bias", "[4]");
    report.expect_invalid(product().c(&short).run(), "c", "broadcasts");
    report.expect_invalid(product().residual(&x).run(), "residual", "broadcasts");
    report.expect_invalid(product().beta(2.0).run(), "beta", "no C");
    report.expect_invalid(product().c(&zeros(&[4])?).update(&mut out), "c", "update");
    report.expect_invalid(product().run_into(&mut zeros(&[4, 2])?), "out", "[2, 4]");

    report.expect_invalid(device.diagonal(&a).run_into(&mut zeros(&[3])?), "out", "[2]");
    report.expect_invalid(device.scale_rows(a.t(), &short).run(), "factors", "[3]");
    let scaled = device.scale_rows(&a, &short);
    let mut union = device.add_csr(&a, &elsewhere).run()?;
    let mut transpose = device.transpose_csr(&a)?;
    report.expect_invalid(scaled.run_into(&mut elsewhere), "out", "other places");
    report.expect_invalid(scaled.run_into(&mut union), "out", "other places");
    report.expect_invalid(scaled.run_into(&mut transpose), "out", "[2, 3]");

    report.expect_invalid(device.transpose_csr_into(&a, &mut union), "out", "[3, 2]");
    report.expect_invalid(
        device.transpose_csr_into(&elsewhere, &mut transpose),
        "out",
        "other places",
    );

    report.expect_invalid(device.add_csr(&a, a.t()).run(), "b", "[2, 3]");
    report.expect_invalid(device.add_csr(&a, &a).run_into(&mut transpose), "out", "[2, 3]");
    report.expect_invalid(device.add_csr(&a, &a).run_into(&mut elsewhere), "out", "wherever a");
    let mut too_few = matrix([0, 1])?;
    report.expect_invalid(device.add_csr(&a, &union).run_into(&mut too_few), "out", "wherever b");
    Ok(())
}
