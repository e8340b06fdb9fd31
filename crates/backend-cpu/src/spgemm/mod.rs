//! CSR × CSR, row by row.
//!
//! `plan` counts products and `tasks` cuts the work. A `worker` sends each row to the `dense`, `esc` or
//! `hash` accumulator that `choice` picks, and then through the `filter`. `assemble` joins the tasks in
//! order, in buffers that `product` has sized. `steps` and `refill` repeat a product on new values.

mod arithmetic;
mod assemble;
mod choice;
mod dense;
mod esc;
mod filter;
mod given;
mod hash;
mod kinship;
mod operands;
mod plan;
mod product;
mod refill;
mod regions;
mod repeat;
mod simd;
mod steps;
mod tasks;
mod team;
#[cfg(test)]
mod tests;
mod tiles;
mod transpose;
mod worker;

use rayon::prelude::*;
use sparsefuse_core::ops::{CsrBuffers, CsrPattern, Gather, Spgemm, SpgemmOps, Transposed};
use sparsefuse_core::{Element, Result};

use self::operands::Structure;
use self::product::Product;
pub use self::refill::CpuSpgemmPlan;
use crate::Cpu;

fn value_bytes<'a, T: Element>(call: &Spgemm<'a, T, Cpu>) -> [&'a [u8]; 2] {
    [call.a, call.b].map(|matrix| bytemuck::cast_slice(&matrix.values[..matrix.nnz]))
}

impl SpgemmOps for Cpu {
    type SpgemmPlan = CpuSpgemmPlan;

    fn count_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<u64> {
        Product::new(self, &call).count()
    }

    fn launch_spgemm<T: Element>(&self, call: Spgemm<'_, T, Self>) -> Result<CsrBuffers<T, Self>> {
        let (offsets, columns, values) =
            Product::new(self, &call).multiply(T::DTYPE, value_bytes(&call))?;
        Ok(CsrBuffers { nnz: columns.len(), offsets, columns, values: values.cast() })
    }

    fn plan_spgemm<T: Element>(
        &self,
        call: Spgemm<'_, T, Self>,
        product: CsrPattern<'_, Self>,
    ) -> Result<CpuSpgemmPlan> {
        Product::new(self, &call).plan_refills(
            T::DTYPE,
            value_bytes(&call),
            Structure::new(product),
        )
    }

    fn refill_spgemm<T: Element>(
        &self,
        plan: &mut CpuSpgemmPlan,
        call: Spgemm<'_, T, Self>,
        product: CsrPattern<'_, Self>,
        values: &mut [T],
    ) -> Result<()> {
        let (product, out) = (Structure::new(product), bytemuck::cast_slice_mut(values));
        Product::new(self, &call).refill(plan, T::DTYPE, value_bytes(&call), product, out)
    }

    fn transpose_pattern(&self, pattern: CsrPattern<'_, Self>) -> Result<Transposed<Self>> {
        transpose::transpose(&self.pool, Structure::new(pattern))
    }

    fn gather<T: Element>(&self, call: Gather<'_, T, Self>) -> Result<()> {
        let Gather { from, sources, to, len } = call;
        let piece = transpose::MIN_ENTRIES_PER_THREAD;
        to[..len].par_chunks_mut(piece).zip(sources.par_chunks(piece)).for_each(|(to, sources)| {
            to.iter_mut().zip(sources).for_each(|(value, &source)| *value = from[source as usize]);
        });
        Ok(())
    }
}
