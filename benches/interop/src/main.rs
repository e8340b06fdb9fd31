//! Times products from each crate's own types to its own types: by that crate, and by sparsefuse
//! with both conversions. Every crate uses all the threads that it can.
//!
//! `cargo run --release [dense] [MATRIX.mtx.gz...]`

use std::collections::BTreeMap;
use std::hint::black_box;
use std::time::{Duration, Instant};

use faer::sparse::SparseColMat;
use faer::sparse::linalg::matmul::sparse_sparse_matmul;
use sparsefuse::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// M, N and K. faer pads the columns of the odd ones, which are then copied.
const SHAPES: [[usize; 3]; 6] =
    [[64, 64, 64], [256; 3], [1024; 3], [1001, 999, 1003], [16, 2048, 2048], [2048, 128, 512]];
const TIME_FOR_EACH: Duration = Duration::from_millis(400);
const FEWEST_ROUNDS: usize = 3;
const ROUND: Duration = Duration::from_millis(10);
/// Lets the threads of one crate go to sleep before the other starts.
const REST: Duration = Duration::from_millis(2);

/// The median of the calls that fill a round.
fn round<R>(work: &dyn Fn() -> Result<R>) -> Result<Duration> {
    std::thread::sleep(REST);
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || start.elapsed() < ROUND {
        let start = Instant::now();
        drop(black_box(work()?));
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[(times.len() - 1) / 2])
}

/// Each crate's times over ours.
#[derive(Default)]
struct Ratios(BTreeMap<&'static str, Vec<f64>>);

impl Ratios {
    /// Takes turns, and compares the best rounds, since other work on the machine only adds time.
    /// `agree` checks our result against theirs.
    fn race<R>(
        &mut self,
        (peer, case): (&'static str, &str),
        theirs: impl Fn() -> Result<R>,
        ours: impl Fn() -> Result<R>,
        agree: impl Fn(&R, &R) -> bool,
    ) -> Result<()> {
        if !agree(&theirs()?, &ours()?) {
            return Err(format!("{peer} and sparsefuse disagree on {case}").into());
        }
        let (start, mut rounds, mut best) = (Instant::now(), 0, [Duration::MAX; 2]);
        while rounds < FEWEST_ROUNDS || start.elapsed() < TIME_FOR_EACH {
            best = [best[0].min(round(&theirs)?), best[1].min(round(&ours)?)];
            rounds += 1;
        }
        let [theirs, ours] = best;
        let ratio = theirs.div_duration_f64(ours);
        println!("{peer:16}{case:24}{theirs:>10.1?}{ours:>10.1?}{ratio:>7.2}×");
        self.0.entry(peer).or_default().push(ratio);
        Ok(())
    }
}

fn close<'a, T: Element>(
    theirs: impl Iterator<Item = &'a T>,
    ours: impl Iterator<Item = &'a T>,
) -> bool {
    let widen = |value: &T| value.to_f64();
    let (theirs, ours): (Vec<_>, Vec<_>) = (theirs.map(widen).collect(), ours.map(widen).collect());
    let tolerance = 1e-4 * theirs.iter().fold(0.0, |most, value| value.abs().max(most));
    theirs.len() == ours.len() && theirs.iter().zip(ours).all(|(a, b)| (a - b).abs() <= tolerance)
}

fn dense<T>(dev: &Cpu, ratios: &mut Ratios, [m, n, k]: [usize; 3]) -> Result<()>
where
    T: Element + ndarray::LinalgScalar + faer::traits::RealField,
{
    let case = &format!("{} {m}×{n}×{k}", T::DTYPE);
    let random = || <T as Element>::from_f64(fastrand::f64() - 0.5);

    let [a, b] = [(m, k), (k, n)].map(|shape| ndarray::Array2::from_shape_simple_fn(shape, random));
    let ours = || {
        let mut c = ndarray::Array2::zeros((m, n));
        dev.matmul(&a.as_dense()?, &b.as_dense()?).run_into(c.as_dense_mut()?)?;
        Ok(c)
    };
    ratios.race(("ndarray", case), || Ok(a.dot(&b)), ours, |x, y| close(x.iter(), y.iter()))?;

    let [a, b] =
        [(m, k), (k, n)].map(|(rows, columns)| faer::Mat::from_fn(rows, columns, |_, _| random()));
    let ours = || {
        let (a, b, mut c) = (a.as_dense()?, b.as_dense()?, faer::Mat::zeros(m, n));
        dev.matmul(&a, &b).run_into(c.as_dense_mut()?)?;
        Ok(c)
    };
    let agree = |x: &faer::Mat<T>, y: &faer::Mat<T>| {
        close(x.col_iter().flat_map(|it| it.iter()), y.col_iter().flat_map(|it| it.iter()))
    };
    ratios.race(("faer dense", case), || Ok(&a * &b), ours, agree)
}

fn sparse(dev: &Cpu, ratios: &mut Ratios, path: &str) -> Result<()> {
    let a = sparsefuse::formats::matrix_market::read::<f64>(path)?;
    let b = if a.shape()[0] == a.shape()[1] { a.clone() } else { a.transpose()? };
    let case = path.rsplit('/').next().unwrap_or(path);
    let product = |a: &dyn AsSparse<f64>, b: &dyn AsSparse<f64>| {
        dev.spgemm(a.as_sparse()?.view()?, b.as_sparse()?.view()?).run()
    };

    let (x, y): (sprs::CsMat<f64>, sprs::CsMat<f64>) = (a.export()?, b.export()?);
    let ours = || Ok(product(&x, &y)?.export()?);
    ratios.race(
        ("sprs", case),
        || Ok(&x * &y),
        ours,
        |x, y| x.indices() == y.indices() && close(x.data().iter(), y.data().iter()),
    )?;

    type Nalgebra = nalgebra_sparse::CsrMatrix<f64>;
    let (x, y): (Nalgebra, Nalgebra) = (a.export()?, b.export()?);
    let ours = || Ok(product(&x, &y)?.export()?);
    ratios.race(
        ("nalgebra-sparse", case),
        || Ok(&x * &y),
        ours,
        |x, y| x.pattern() == y.pattern() && close(x.values().iter(), y.values().iter()),
    )?;

    let (x, y): (SparseColMat<usize, f64>, SparseColMat<usize, f64>) = (a.export()?, b.export()?);
    let parallelism = faer::get_global_parallelism();
    let theirs = || Ok(sparse_sparse_matmul(x.as_ref(), y.as_ref(), 1.0, parallelism)?);
    let ours = || Ok(product(&y.transpose(), &x.transpose())?.export_t()?);
    ratios.race(("faer sparse", case), theirs, ours, |x, y| {
        x.row_idx() == y.row_idx() && close(x.val().iter(), y.val().iter())
    })
}

fn main() -> Result<()> {
    let (dev, mut ratios) = (Cpu::new(), Ratios::default());
    println!("{}\n{:40}{:>10}{:>10}", dev.name(), "", "theirs", "ours");
    for argument in std::env::args().skip(1) {
        if argument != "dense" {
            sparse(&dev, &mut ratios, &argument)?;
            continue;
        }
        for shape in SHAPES {
            dense::<f32>(&dev, &mut ratios, shape)?;
            dense::<f64>(&dev, &mut ratios, shape)?;
        }
    }
    for (peer, ratios) in ratios.0 {
        let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        let least = ratios.into_iter().fold(f64::INFINITY, f64::min);
        println!("{peer}: {mean:.2}× (geometric mean), least {least:.2}×");
    }
    Ok(())
}
