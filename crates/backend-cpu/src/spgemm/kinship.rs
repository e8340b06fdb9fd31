//! Finds rows of the product whose pattern follows from that of the row above, as on grids and in
//! meshes with several unknowns at a node. Such rows need no symbolic work at all.

use std::sync::Arc;

use sparsefuse_core::Result;

use super::operands::{PROBES, Structure, probes};
use super::team::share;
use crate::buffer::{CpuBuffer, Pool};

/// Up to this many products, sorting a row beats reusing a pattern.
const MAX_SORTED_PRODUCTS: u64 = 16;
const MIN_TERMS: usize = 512;
const ROWS_PER_BLOCK: usize = 2048;

/// How a row's columns compare with those of the row above.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kinship {
    Unrelated,
    Same,
    /// Each is greater by one.
    Shifted,
}

#[inline(always)]
fn kinship(matrix: &Structure, row: usize) -> Kinship {
    let Some(above) = row.checked_sub(1) else { return Kinship::Unrelated };
    let (above, below) = (matrix.row(above), matrix.row(row));
    let (Some(first_above), Some(first)) = (above.first(), below.first()) else {
        return Kinship::Unrelated;
    };
    let shift = first.wrapping_sub(*first_above);
    let differences = above.iter().zip(below).map(|(above, below)| (above + shift) ^ below);
    let related = (above.len() == below.len()) & (shift <= 1)
        && differences.fold(0, |all, bits| all | bits) == 0;
    match (related, shift) {
        (false, _) => Kinship::Unrelated,
        (true, 0) => Kinship::Same,
        (true, _) => Kinship::Shifted,
    }
}

pub(super) struct Relatives<'a> {
    a: Structure<'a>,
    /// 1 for each shifted row of B. Empty where A has too few shifted terms to repay finding them.
    shifted_in_b: CpuBuffer<u8>,
}

impl<'a> Relatives<'a> {
    /// `None` if few rows would gain.
    pub fn find(
        pool: &Arc<Pool>,
        a: Structure<'a>,
        b: Structure,
        threads: usize,
    ) -> Result<Option<Self>> {
        let products =
            |row| a.row(row).iter().map(|&term| b.entries(term as usize).len() as u64).sum::<u64>();
        // A small product could not win back the probes.
        if a.columns.len() < MIN_TERMS {
            return Ok(None);
        }
        let mut counts = [0; 3];
        for row in probes(a.rows()) {
            let kinship = kinship(&a, row);
            counts[kinship as usize] +=
                usize::from(kinship != Kinship::Unrelated && products(row) > MAX_SORTED_PRODUCTS);
        }
        let common = |wanted: Kinship| counts[wanted as usize] >= PROBES / 8;
        if a.columns.len() >= b.rows() && common(Kinship::Shifted) {
            let mut shifted_in_b = CpuBuffer::unspecified(pool, b.rows())?;
            let blocks = shifted_in_b.chunks_mut(ROWS_PER_BLOCK).enumerate();
            share(threads.min(blocks.len() / 4), blocks, |blocks| {
                for (block, flags) in blocks {
                    for (row, flag) in (block * ROWS_PER_BLOCK..).zip(flags) {
                        *flag = u8::from(kinship(&b, row) == Kinship::Shifted);
                    }
                }
            });
            return Ok(Some(Self { a, shifted_in_b }));
        }
        Ok(common(Kinship::Same).then(|| Self { a, shifted_in_b: CpuBuffer::default() }))
    }

    /// A row of the product repeats if A's does. It is shifted if A's is, and every row of B in it.
    #[inline(always)]
    pub fn of_product(&self, row: usize, products: u64) -> Kinship {
        if products <= MAX_SORTED_PRODUCTS {
            return Kinship::Unrelated;
        }
        let shifted_in_b = &self.shifted_in_b[..];
        let is_shifted = |&term: &u32| shifted_in_b.get(term as usize) == Some(&1);
        match kinship(&self.a, row) {
            Kinship::Shifted if !self.a.row(row).iter().all(is_shifted) => Kinship::Unrelated,
            kinship => kinship,
        }
    }
}
