//! Finds rows of the product whose pattern follows from that of the row above, as on grids and in
//! meshes with several unknowns at a node. Such rows need no symbolic work at all.

use std::sync::Arc;

use sparsefuse_core::Result;

use super::operands::{PROBES, Structure, probes};
use super::team::share;
use crate::buffer::{CpuBuffer, Pool};

/// Up to this many products, sorting a row beats reusing a pattern, unless the run is long.
pub(super) const MAX_SORTED_PRODUCTS: usize = 16;
/// Up to this many, it beats finding out.
const MAX_UNRELATED_PRODUCTS: u64 = 4;
const MIN_TERMS: usize = 512;
const ROWS_PER_BLOCK: usize = 2048;
/// Within a run of shifted rows, this many are tested at once.
pub(super) const GROUP: usize = 8;

/// How a row's columns compare with those of the row above.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kinship {
    Unrelated,
    Same,
    /// Each is greater by one.
    Shifted,
}

impl Kinship {
    /// Rows with no more products than this gain nothing. Only shifted ones come in long runs.
    fn most_sorted(self) -> u64 {
        if self == Self::Shifted { MAX_UNRELATED_PRODUCTS } else { MAX_SORTED_PRODUCTS as u64 }
    }

    /// How far to the right the columns are, if they are related.
    #[inline(always)]
    pub fn shift(self) -> Option<u32> {
        (self as u32).checked_sub(1)
    }
}

#[inline(always)]
pub(super) fn kinship(matrix: &Structure, row: usize) -> Kinship {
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

/// Whether a group of rows from `first` on exists and is all shifted. The row above is not empty.
#[inline(always)]
fn is_shifted_group(matrix: &Structure, first: usize) -> bool {
    let Some(offsets) = matrix.offsets[first - 1..].first_chunk::<{ GROUP + 2 }>() else {
        return false;
    };
    let len = offsets[1] - offsets[0];
    let lengths = offsets.array_windows().map(|[start, end]| end - start);
    let columns = &matrix.columns[offsets[0] as usize..offsets[GROUP + 1] as usize];
    let differences =
        columns.iter().zip(&columns[len as usize..]).map(|(above, own)| (above + 1) ^ own);
    lengths.fold(0, |all, own| all | own ^ len) == 0
        && differences.fold(0, |all, bits| all | bits) == 0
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
                usize::from(kinship != Kinship::Unrelated && products(row) > kinship.most_sorted());
        }
        let common = |wanted: Kinship| counts[wanted as usize] >= PROBES / 8;
        if a.columns.len() >= b.rows() && common(Kinship::Shifted) {
            let mut shifted_in_b = CpuBuffer::unspecified(pool, b.rows())?;
            let blocks = shifted_in_b.chunks_mut(ROWS_PER_BLOCK).enumerate();
            share(threads.min(blocks.len() / 4), blocks, |blocks| {
                blocks.for_each(|(block, flags)| flag_shifted(&b, block * ROWS_PER_BLOCK, flags));
            });
            return Ok(Some(Self { a, shifted_in_b }));
        }
        Ok(common(Kinship::Same).then(|| Self { a, shifted_in_b: CpuBuffer::default() }))
    }

    /// A row of the product repeats if A's does. It is shifted if A's is, and every row of B in it.
    #[inline(always)]
    pub fn of_product(&self, row: usize, products: u64) -> Kinship {
        if products <= MAX_UNRELATED_PRODUCTS {
            return Kinship::Unrelated;
        }
        let shifted_in_b = &self.shifted_in_b[..];
        let is_shifted = |&term: &u32| shifted_in_b.get(term as usize) == Some(&1);
        match kinship(&self.a, row) {
            Kinship::Shifted if !self.a.row(row).iter().all(is_shifted) => Kinship::Unrelated,
            kinship => kinship,
        }
    }

    /// Whether a group of rows of the product from `first` on is all shifted, as the row above is.
    #[inline(always)]
    pub fn shifts_group(&self, first: usize) -> bool {
        let flags =
            |&term: &u32| self.shifted_in_b[term as usize..].first_chunk() == Some(&[1; GROUP]);
        is_shifted_group(&self.a, first) && self.a.row(first).iter().all(flags)
    }
}

/// Sets a flag for each shifted row from `row` on, and clears the others.
fn flag_shifted(matrix: &Structure, mut row: usize, mut flags: &mut [u8]) {
    while let Some(flag) = flags.split_off_first_mut() {
        *flag = u8::from(kinship(matrix, row) == Kinship::Shifted);
        row += 1;
        while *flag == 1 && flags.len() >= GROUP && is_shifted_group(matrix, row) {
            flags.split_off_mut(..GROUP).unwrap_or_default().fill(1);
            row += GROUP;
        }
    }
}
