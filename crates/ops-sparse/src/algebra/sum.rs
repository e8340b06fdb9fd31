use std::borrow::BorrowMut;
use std::sync::Arc;

use sparsefuse_core::ops::{self, CsrOps, PatternBuffers, SpgemmOps};
use sparsefuse_core::{Element, Error, Result};
use sparsefuse_ops_gemm::epilogue::check_shape;

use crate::pattern::{Pattern, PatternView};
use crate::{Csr, CsrView};

/// `alpha·A + beta·B` for CSR matrices, ready for its scales or to run.
///
/// The sum has an entry wherever either term has one, even if its value is zero. Each is rounded
/// to its type once.
#[must_use = "a sum does nothing until it is run"]
pub struct CsrSum<'a, T: Element, D: CsrOps> {
    device: &'a D,
    terms: [CsrView<'a, T, D>; 2],
    scales: [f64; 2],
}

impl<'a, T: Element, D: CsrOps + SpgemmOps> CsrSum<'a, T, D> {
    pub(super) fn new(device: &'a D, terms: [CsrView<'a, T, D>; 2]) -> Self {
        Self { device, terms, scales: [1.0; 2] }
    }

    /// Scales A. The default is 1.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::from_triplets([2, 2], &[0], &[1], &[4.0])?)?;
    /// assert_eq!(dev.add_csr(&a, a.t()).alpha(2.0).run()?.to_host()?.values(), [8.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn alpha(mut self, alpha: f64) -> Self {
        self.scales[0] = alpha;
        self
    }

    /// Scales B. The default is 1.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::from_triplets([2, 2], &[0], &[1], &[4.0])?)?;
    /// assert_eq!(dev.add_csr(&a, a.t()).beta(-1.0).run()?.to_host()?.values(), [4.0, -4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn beta(mut self, beta: f64) -> Self {
        self.scales[1] = beta;
        self
    }

    /// The sum as a new matrix. Waits for the device, unless the terms share a pattern.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::from_triplets([2, 2], &[0], &[1], &[4.0])?)?;
    /// assert_eq!(dev.add_csr(&a, a.t()).run()?.to_host()?.values(), [4.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run(&self) -> Result<Csr<T, D>> {
        let mut transposes = [None, None];
        let terms = self.upright(&mut transposes)?;
        let mut out = Csr::allocate(self.device, self.unite(terms.map(|term| term.pattern))?)?;
        self.fill(terms, &mut out)?;
        Ok(out)
    }

    /// Overwrites the values of `out`, which has an entry wherever a term has one. Its other entries
    /// become zero. With an earlier sum of the same matrices, this neither allocates nor waits.
    ///
    /// ```
    /// # use sparsefuse_backend_cpu::prelude::*;
    /// # let dev = Cpu::new();
    /// let a = CsrMatrix::from_triplets([2, 2], &[0, 1], &[1, 1], &[3.0, 5.0])?;
    /// let (a, identity) = (dev.upload_csr(&a)?, dev.upload_csr(&CsrMatrix::identity(2)?)?);
    /// let mut shifted = dev.add_csr(&a, &identity).run()?;
    /// dev.add_csr(&a, &identity).beta(-2.0).run_into(&mut shifted)?;
    /// assert_eq!(shifted.to_host()?.values(), [-2.0, 3.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run_into(&self, out: &mut Csr<T, D>) -> Result<()> {
        check_shape("out", &out.shape(), &self.terms[0].shape())?;
        let mut transposes = [None, None];
        let terms = self.upright(&mut transposes)?;
        for (term, name) in terms.iter().zip(["a", "b"]) {
            if !out.pattern.covers(self.device, term.pattern)? {
                let expected = format_args!("an entry wherever {name} has one");
                return Err(Error::invalid("out", "entries in other places", expected));
            }
        }
        self.fill(terms, out)
    }

    fn upright<'t>(
        &'t self,
        [first, second]: &'t mut [Option<Csr<T, D>>; 2],
    ) -> Result<[CsrView<'t, T, D>; 2]> {
        let [a, b] = self.terms;
        check_shape("b", &b.shape(), &a.shape())?;
        Ok([a.upright(self.device, first)?, b.upright(self.device, second)?])
    }

    /// A term that has all the entries shares its pattern, so plans recognise the sum.
    fn unite(&self, terms @ [a, b]: [PatternView<'_, D>; 2]) -> Result<Arc<Pattern<D>>> {
        let (larger, smaller) = if a.stored.nnz >= b.stored.nnz { (a, b) } else { (b, a) };
        let is_larger = a.identity == b.identity || smaller.stored.nnz == 0;
        let found = (!is_larger).then(|| self.device.unite_patterns([a.stored, b.stored]));
        let union = match found.transpose()? {
            Some(PatternBuffers { nnz, offsets, columns }) if nnz > larger.stored.nnz => {
                Pattern::new(a.stored.shape, nnz, offsets, columns)
            }
            _ => larger.keep(self.device)?,
        };
        terms.iter().for_each(|term| union.note_covered(term.identity));
        Ok(union)
    }

    fn fill(&self, terms: [CsrView<'_, T, D>; 2], out: &mut Csr<T, D>) -> Result<()> {
        if out.nnz() == 0 {
            return Ok(());
        }
        let (terms, pattern) = (terms.map(|term| term.stored()), out.pattern.arrays());
        let call = ops::CsrSum { scales: self.scales, terms, pattern };
        self.device.launch_csr_sum(call, out.values.borrow_mut())
    }
}
