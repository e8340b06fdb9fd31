//! Solves Poisson's equation on a cube by smoothed-aggregation multigrid, then changes the material
//! and solves again with the same plans.
//!
//! `cargo run --release --example multigrid -- [auto|cpu|cuda|wgpu] [points along a side]`
//!
//! The hierarchy and the vectors stay on the device. A solve reads back one number per cycle.

use std::time::Instant;

use sparsefuse::Result;
use sparsefuse::prelude::*;

const TOLERANCE: f64 = 1e-8;
const MOST_CYCLES: usize = 100;
/// An aggregate is a cube with this many points along a side.
const COARSENING: usize = 3;
/// The weight ω of the Jacobi step that smooths the aggregates.
const DAMPING: f64 = 0.9;
/// Corrections from aggregates fall short, and are stretched by this.
const STRETCH: f64 = 1.4;
/// Jacobi sweeps with these weights make up the Chebyshev polynomial for eigenvalues from 0.2 to 2.
const SWEEPS: [f64; 3] = [0.532, 0.909, 3.119];

/// The seven-point operator `-∇·(k∇u)`, with `u = 0` outside. The conductivity `k` rises by `contrast`
/// from one corner of the cube to the other.
fn poisson(side: usize, contrast: f64) -> Result<CsrMatrix<f64>> {
    let (points, mut offsets, mut columns, mut values) = (side.pow(3), vec![0], vec![], vec![]);
    for point in 0..points {
        let axes = [side * side, side, 1].map(|stride| (stride, point / stride % side));
        let depth: usize = axes.iter().map(|(_, place)| place).sum();
        let conductivity = |shift: f64| contrast.powf((depth as f64 + shift) / (3 * side) as f64);
        let (back, forward) = (conductivity(-0.5), conductivity(0.5));
        let before = axes.iter().filter(|(_, place)| *place > 0);
        let after = axes.iter().rev().filter(|(_, place)| place + 1 < side);
        let row = (before.map(|(stride, _)| (point - stride, -back)))
            .chain([(point, 3.0 * (back + forward))])
            .chain(after.map(|(stride, _)| (point + stride, -forward)));
        for (column, value) in row {
            columns.push(column as u32);
            values.push(value);
        }
        offsets.push(columns.len() as u64);
    }
    CsrMatrix::new([points, points], offsets, columns, values)
}

/// Gives each point the value of its aggregate.
fn aggregates(side: usize) -> Result<CsrMatrix<f64>> {
    let (points, coarse_side) = (side.pow(3), side.div_ceil(COARSENING));
    let aggregate = |point: usize| {
        let places = [side * side, side, 1].map(|stride| point / stride % side / COARSENING);
        places.into_iter().fold(0, |index, place| index * coarse_side + place) as u32
    };
    let (offsets, columns) = ((0..=points as u64).collect(), (0..points).map(aggregate).collect());
    CsrMatrix::new([points, coarse_side.pow(3)], offsets, columns, vec![1.0; points])
}

/// The system `a·x = b` on one grid, and all the coarser ones.
struct Grid<D: Backend> {
    a: Csr<f64, D>,
    identity: Csr<f64, D>,
    diagonal: Tensor<f64, D>,
    inverse_diagonal: Csr<f64, D>,
    b: Tensor<f64, D>,
    x: Tensor<f64, D>,
    residual: Tensor<f64, D>,
    /// A grid of one point has none.
    coarsening: Option<Box<Coarsening<D>>>,
}

/// The next grid, whose operator is `R·A·P` with `P = (I − ω·D⁻¹A)·aggregates` and `R = Pᵀ`.
struct Coarsening<D: Backend> {
    aggregates: Csr<f64, D>,
    scaled: Csr<f64, D>,
    smoother: Csr<f64, D>,
    p: Csr<f64, D>,
    r: Csr<f64, D>,
    p_plan: SpgemmPlan<f64, D>,
    rap_plan: SpgemmPlan<f64, D, 3>,
    grid: Grid<D>,
}

impl<D: Backend> Grid<D> {
    fn new(dev: &D, a: Csr<f64, D>, side: usize) -> Result<Self> {
        let [points, _] = a.shape();
        let identity = dev.upload_csr(&CsrMatrix::identity(points)?)?;
        let diagonal = dev.diagonal(&a).run()?;
        let inverse_diagonal = dev.scale_rows(&identity, &diagonal).divide().run()?;
        let mut coarsening = None;
        if side > 1 {
            let aggregates = dev.upload_csr(&aggregates(side)?)?;
            let scaled = dev.scale_rows(&a, &diagonal).divide().run()?;
            let smoother = dev.add_csr(&identity, &scaled).beta(-DAMPING).run()?;
            let mut p_plan = dev.spgemm(&smoother, &aggregates).plan()?;
            let p = p_plan.run(&smoother, &aggregates)?;
            let r = dev.transpose_csr(&p)?;
            let mut rap_plan = dev.triple_product(&r, &a, &p).plan()?;
            let grid = Self::new(dev, rap_plan.run(&r, &a, &p)?, side.div_ceil(COARSENING))?;
            coarsening = Some(Box::new(Coarsening {
                aggregates,
                scaled,
                smoother,
                p,
                r,
                p_plan,
                rap_plan,
                grid,
            }));
        }
        let (b, x, residual) = (dev.zeros([points])?, dev.zeros([points])?, dev.zeros([points])?);
        Ok(Self { a, identity, diagonal, inverse_diagonal, b, x, residual, coarsening })
    }

    /// Carries new values of `a` down the hierarchy. No pattern is worked out again.
    fn refresh(&mut self, dev: &D) -> Result<()> {
        let Self { a, identity, diagonal, inverse_diagonal, coarsening, .. } = self;
        dev.diagonal(&*a).run_into(&mut *diagonal)?;
        dev.scale_rows(&*identity, &*diagonal).divide().run_into(inverse_diagonal)?;
        let Some(next) = coarsening else { return Ok(()) };
        dev.scale_rows(&*a, &*diagonal).divide().run_into(&mut next.scaled)?;
        dev.add_csr(&*identity, &next.scaled).beta(-DAMPING).run_into(&mut next.smoother)?;
        next.p_plan.run_into(&next.smoother, &next.aggregates, &mut next.p)?;
        dev.transpose_csr_into(&next.p, &mut next.r)?;
        next.rap_plan.run_into(&next.r, &*a, &next.p, &mut next.grid.a)?;
        next.grid.refresh(dev)
    }

    fn update_residual(&mut self, dev: &D) -> Result<()> {
        dev.spmm(&self.a, &self.x).alpha(-1.0).c(&self.b).run_into(&mut self.residual)
    }

    /// Takes Jacobi steps from a current residual, and leaves it current.
    fn smooth(&mut self, dev: &D, weights: &[f64]) -> Result<()> {
        weights.iter().try_for_each(|&weight| {
            dev.spmm(&self.inverse_diagonal, &self.residual).alpha(weight).add_into(&mut self.x)?;
            self.update_residual(dev)
        })
    }

    /// Starts over from `x = weight·D⁻¹b`, the first Jacobi step from zero.
    fn restart(&mut self, dev: &D, weight: f64) -> Result<()> {
        dev.spmm(&self.inverse_diagonal, &self.b).alpha(weight).run_into(&mut self.x)?;
        self.update_residual(dev)
    }

    /// One V-cycle, from a current residual.
    fn cycle(&mut self, dev: &D) -> Result<()> {
        self.smooth(dev, &SWEEPS)?;
        let Some(next) = &mut self.coarsening else { return Ok(()) };
        dev.spmm(&next.r, &self.residual).run_into(&mut next.grid.b)?;
        // On a single point this step is exact.
        next.grid.restart(dev, 1.0)?;
        next.grid.cycle(dev)?;
        dev.spmm(&next.p, &next.grid.x).alpha(STRETCH).add_into(&mut self.x)?;
        self.update_residual(dev)?;
        self.smooth(dev, &SWEEPS)
    }

    /// The number of cycles taken, and the residual's norm relative to that of `b`.
    fn solve(&mut self, dev: &D) -> Result<(usize, f64)> {
        self.restart(dev, 0.0)?;
        let (initial, mut cycles, mut relative) = (norm(dev, &self.residual)?, 0, 1.0);
        while relative > TOLERANCE && cycles < MOST_CYCLES {
            self.cycle(dev)?;
            (cycles, relative) = (cycles + 1, norm(dev, &self.residual)? / initial);
        }
        Ok((cycles, relative))
    }
}

fn norm<D: Backend>(dev: &D, vector: &Tensor<f64, D>) -> Result<f64> {
    let row = vector.view_as([1, vector.shape().count()])?;
    Ok(dev.matmul(row, row.t()).run()?.to_vec()?[0].sqrt())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |index, default: &str| std::env::args().nth(index).unwrap_or(default.into());
    let dev = &AnyDevice::open(argument(1, "auto").parse()?)?;
    let side: usize = argument(2, "64").parse()?;
    if !(1..=1024).contains(&side) {
        return Err("a side has from 1 to 1024 points".into());
    }
    let since = |start: Instant| dev.synchronize().map(|()| start.elapsed());

    let a = dev.upload_csr(&poisson(side, 1.0)?)?;
    let start = Instant::now();
    let mut grid = Grid::new(dev, a, side)?;
    println!("{}: {side}³ points, set up in {:.1?}", dev.name(), since(start)?);
    grid.b = dev.upload(&vec![1.0; side.pow(3)], [side.pow(3)])?;

    for contrast in [1.0, 10.0, 1000.0] {
        grid.a.set_values(poisson(side, contrast)?.values())?;
        let start = Instant::now();
        grid.refresh(dev)?;
        print!("contrast {contrast:4}: refreshed in {:.1?}, ", since(start)?);
        let start = Instant::now();
        let (cycles, residual) = grid.solve(dev)?;
        println!("residual {residual:.1e} after {cycles} cycles in {:.1?}", since(start)?);
        if residual.is_nan() || residual > TOLERANCE {
            return Err(format!("the residual has not reached {TOLERANCE:e}").into());
        }
    }
    Ok(())
}

#[test]
fn a_refreshed_hierarchy_finds_a_known_solution_as_a_new_one_does() -> Result<()> {
    let (dev, side) = (&Cpu::new(), 14);
    let (old, new) = (poisson(side, 1.0)?, poisson(side, 1000.0)?);
    let solution = Vec::from_iter((0..side.pow(3)).map(|point| (point as f64).sin()));
    let mut refreshed = Grid::new(dev, dev.upload_csr(&old)?, side)?;
    refreshed.a.set_values(new.values())?;
    refreshed.refresh(dev)?;

    let mut outcomes = Vec::new();
    for mut grid in [refreshed, Grid::new(dev, dev.upload_csr(&new)?, side)?] {
        grid.b = dev.spmm(&grid.a, &dev.upload(&solution, [solution.len()])?).run()?;
        let (cycles, residual) = grid.solve(dev)?;
        assert!(cycles <= 15 && residual <= TOLERANCE, "{residual:e} after {cycles} cycles");
        let found = grid.x.to_vec()?;
        assert!(found.iter().zip(&solution).all(|(found, known)| (found - known).abs() < 1e-5));
        outcomes.push(found);
    }
    assert_eq!(outcomes[0], outcomes[1]);
    Ok(())
}
