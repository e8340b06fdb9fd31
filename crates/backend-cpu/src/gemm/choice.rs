//! Which kernel runs a product. Costs are counted in vector multiplies.

use sparsefuse_core::{Error, Result};

use super::Order;
use super::kernel_set::{KernelSet, Method};
use super::kernels::DOT_COLUMNS;
use super::problem::{Problem, Source};
use crate::simd::favours_16_bits;

/// Moving one vector through a transposition.
const TRANSPOSE: f32 = 5.0;
/// Packing one vector of weights, and waiting for it with no multiplies to hide the wait.
pub const PACK: f32 = 10.0;

/// The kernel that the call names, or else the fastest one.
pub fn choose(problem: &Problem) -> Result<(&'static KernelSet, Method)> {
    let mut sets = KernelSet::supported(problem.dtype);
    let chosen = match problem.kernel {
        None => sets.find_map(|set| Some((set, fastest(set, problem)?))),
        Some(name) => sets
            .flat_map(|set| Method::ALL.map(|method| (set, method)))
            .find(|&(set, method)| set.name(method) == Some(name) && can_run(set, method, problem)),
    };
    chosen.ok_or_else(|| {
        let name = problem.kernel.unwrap_or("this processor");
        Error::Unsupported(format!(
            "{name} cannot multiply {} weights in this layout",
            problem.dtype
        ))
    })
}

fn can_run(set: &KernelSet, method: Method, problem: &Problem) -> bool {
    let pairs = set.copy_pairs.is_some();
    match (method, problem.weights) {
        (Method::Outer, Source::Plain(_)) => true,
        (Method::Outer, Source::Packed(weights)) => {
            weights.order == if pairs { Order::Pairs } else { Order::Single }
        }
        (Method::Dot, Source::Plain(weights)) => {
            weights.first.column == problem.dtype.size() && (!pairs || problem.k.is_multiple_of(2))
        }
        (Method::Permute24 | Method::Gather24, Source::Packed(weights)) => {
            weights.order == Order::Sparse24 && set.name(method).is_some()
        }
        _ => false,
    }
}

/// `None` if a later set would be faster, or if this one cannot read the weights.
fn fastest(set: &KernelSet, problem: &Problem) -> Option<Method> {
    let [m, n, k] = [problem.m, problem.n, problem.k.max(1)].map(|extent| extent as f32);
    let (lanes, width) = (set.lanes as f32, set.cell_width());
    let padded =
        |extent: usize, unit: usize| (extent + (extent.wrapping_neg() & (unit - 1))) as f32;
    let runs = |method| can_run(set, method, problem);
    if runs(Method::Gather24) {
        // For each vector of weights: a shuffle and a multiply, against a load and a multiply for
        // each vector of tokens, a broadcast for each tile of them, and two transpositions.
        let tiles = problem.m.div_ceil(set.gather24[0].cells * width) as f32;
        let gather =
            0.6 * padded(problem.m, width) + 0.35 * lanes * tiles + TRANSPOSE * (m / n + m / k);
        return Some(if gather < 0.83 * m { Method::Gather24 } else { Method::Permute24 });
    }
    if runs(Method::Permute24) {
        return Some(Method::Permute24);
    }
    if runs(Method::Dot) {
        // Dot products pay to fold each sum across its lanes, where outer products pay to pack.
        let converts = set.converts() && !favours_16_bits();
        let dot = padded(problem.n, DOT_COLUMNS)
            * m
            * (if converts { 1.5 } else { 1.1 } + TRANSPOSE * lanes / k.min(1024.0));
        if dot < padded(problem.n, width) * (m + PACK) {
            return Some(Method::Dot);
        }
    }
    // A few tokens are bound by memory, and only single values can be read where they lie.
    let packs_in_vain =
        set.copy_pairs.is_some() && problem.m <= 6 && matches!(problem.weights, Source::Plain(_));
    (runs(Method::Outer) && !packs_in_vain).then_some(Method::Outer)
}
