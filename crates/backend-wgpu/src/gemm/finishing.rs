//! The host's side of `gemm/epilogue.wgsl`, which dense, 2:4 and CSR products share.

use sparsefuse_core::ops::{self, Addend, Operand};
use sparsefuse_core::{Activation, DType, Element, Result};
use sparsefuse_shaders::Constant;

use crate::Wgpu;
use crate::commands::{Dispatch, Window};
use crate::device::Gpu;
use crate::strided::{Extent, Repacked, Strided, excess};

#[derive(Clone, Copy)]
pub(super) enum Term<'a> {
    Absent,
    Operand(Strided<'a>),
    /// What the output holds before the call.
    Output,
}

impl<'a> Term<'a> {
    pub(super) fn bias<T: Element>(bias: &Option<Operand<'a, T, Wgpu>>) -> Result<Self> {
        bias.as_ref().map_or(Ok(Self::Absent), |bias| Strided::of("bias", bias).map(Self::Operand))
    }

    fn addend<T: Element>(
        name: &'static str,
        addend: &Option<Addend<'a, T, Wgpu>>,
    ) -> Result<Self> {
        Ok(match addend {
            None => Self::Absent,
            Some(Addend::Output) => Self::Output,
            Some(Addend::Operand(operand)) => Self::Operand(Strided::of(name, operand)?),
        })
    }

    fn operand(self) -> Option<Strided<'a>> {
        match self {
            Self::Operand(operand) => Some(operand),
            _ => None,
        }
    }
}

/// An operand in place or its copy.
pub(crate) enum Readable<'a> {
    InPlace(Strided<'a>),
    Copied(Repacked),
}

impl Readable<'_> {
    pub(super) fn get(&self) -> Strided<'_> {
        match self {
            Self::InPlace(operand) => *operand,
            Self::Copied(copy) => copy.chunks(),
        }
    }
}

/// `Params` of `gemm/params.wgsl`, after `groups`.
#[repr(C)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct Params {
    pub(crate) m: u32,
    pub(crate) n: u32,
    pub(crate) batches: u32,
    pub(crate) k: u32,
    pub(crate) split_chunks: u32,
    pub(crate) splits: u32,
    pub(crate) parts: u32,
    pub(crate) tiles: [u32; 2],
    pub(crate) activation: u32,
    pub(crate) terms: u32,
    pub(crate) scales: [[u32; 2]; 2],
    /// A and each side's weights.
    pub(crate) factors: [[u32; 4]; 3],
    /// The terms and the output.
    pub(crate) places: [[u32; 4]; 4],
}

impl Params {
    pub(crate) fn words(&self) -> &[u32] {
        bytemuck::cast_slice(std::slice::from_ref(self))
    }
}

/// A scalar as `real_from_bits` takes it.
pub(crate) fn scalar_words(dtype: DType, scalar: f64) -> [u32; 2] {
    match dtype {
        DType::F64 => bytemuck::cast(scalar),
        _ => [(scalar as f32).to_bits(), 0],
    }
}

/// What follows a product, without its types.
pub(crate) struct Finishing<'a> {
    pub(crate) dtype: DType,
    /// C or the gating's bias, the bias and the residual.
    pub(super) terms: [Term<'a>; 3],
    pub(crate) out: Strided<'a>,
    /// Alpha and beta.
    scales: [f64; 2],
    activation: Activation,
}

impl<'a> Finishing<'a> {
    pub(crate) fn new<T: Element>(
        epilogue: &ops::Epilogue<'a, T, Wgpu>,
        out: Strided<'a>,
    ) -> Result<Self> {
        let ops::Epilogue { alpha, beta, c, bias, activation, residual } = epilogue;
        let terms = [Term::addend("c", c)?, Term::bias(bias)?, Term::addend("residual", residual)?];
        Ok(Self { dtype: T::DTYPE, terms, out, scales: [*alpha, *beta], activation: *activation })
    }

    pub(super) fn transpose(&mut self) {
        self.out = self.out.transposed();
        for term in &mut self.terms {
            if let Term::Operand(operand) = term {
                *operand = operand.transposed();
            }
        }
    }

    /// The axis of the output to shorten, if a block of this extent spans over `limit` bytes. Terms
    /// are copied if their buffer `is_written`.
    pub(crate) fn overflow(
        &self,
        step @ [batches, m, n]: Extent,
        limit: usize,
        is_written: impl Fn(&wgpu::Buffer) -> bool,
    ) -> Option<usize> {
        let term = |term: Strided<'_>| match is_written(term.buffer) {
            true => excess(term.distinct([batches, m, n.next_multiple_of(8)]), limit / term.size),
            false => term.overflow(step, limit),
        };
        let mut operands = self.terms.iter().filter_map(|term| term.operand());
        operands.find_map(term).or_else(|| self.out.overflow(step, limit))
    }

    /// The extents and scalars of a block.
    pub(crate) fn params(&self, extent: Extent) -> Params {
        let [batches, m, n] = extent.map(|extent| extent as u32);
        let scales = self.scales.map(|scale| scalar_words(self.dtype, scale));
        Params { m, n, batches, activation: self.activation as u32, scales, ..Params::default() }
    }

    /// The terms of a block, copied if their buffer `is_written`.
    pub(crate) fn readable(
        &self,
        gpu: &Gpu,
        start: Extent,
        extent: Extent,
        is_written: impl Fn(&wgpu::Buffer) -> bool,
    ) -> Result<[Option<Readable<'a>>; 3]> {
        let mut terms = [None, None, None];
        for (readable, term) in terms.iter_mut().zip(self.terms) {
            *readable = match term.operand().map(|term| term.from(start)) {
                Some(term) if is_written(term.buffer) => {
                    Some(Readable::Copied(gpu.repack(term, extent)?))
                }
                term => term.map(Readable::InPlace),
            };
        }
        Ok(terms)
    }

    /// Places the `readable` terms and the output of a block in `params`.
    pub(crate) fn epilogue<'b>(
        &'b self,
        terms: &'b [Option<Readable<'_>>; 3],
        start: Extent,
        extent: Extent,
        params: &mut Params,
    ) -> Epilogue<'b> {
        let (size, out) = (self.dtype.size(), self.out.from(start));
        let [c, bias, residual] = terms.each_ref().map(|term| match term.as_ref()? {
            Readable::InPlace(term) => Some(*term),
            Readable::Copied(copy) => Some(copy.chunks().narrowed(size)),
        });
        let elements = [c, bias, residual, Some(out)];
        let quads = elements.map(|it| it.and_then(|it| it.widened(4 * it.size, extent[2])));
        let aligned = quads.iter().flatten().count() == elements.iter().flatten().count();
        let (operands, columns) =
            if aligned { (quads, extent[2] / 4) } else { (elements, extent[2]) };
        let bound = operands.map(|it| it.map(|it| it.bind([extent[0], extent[1], columns])));
        params.places = bound.map(|bound| bound.map_or([0; 4], |(_, at)| at));
        // The bits that `gemm/epilogue.wgsl` tests: a term's own, or the next for the output.
        let bit = |(term, shift): (_, u32)| match term {
            Term::Absent => 0,
            Term::Operand(_) => 1u32 << shift,
            Term::Output => 2 << shift,
        };
        params.terms = self.terms.into_iter().zip([0, 2, 3]).map(bit).sum();
        let [terms @ .., bound_out] = bound.map(|bound| bound.map(|(window, _)| window));
        Epilogue {
            terms,
            out: bound_out.unwrap_or_else(|| out.bind(extent).0),
            constants: [("QUADS", aligned.into()), ("HALF_OUT", (out.size == 2).into())],
        }
    }
}

/// What `gemm/epilogue.wgsl` binds.
pub(crate) struct Epilogue<'a> {
    terms: [Option<Window<'a>>; 3],
    out: Window<'a>,
    constants: [Constant; 2],
}

impl<'a> Epilogue<'a> {
    pub(crate) fn bind(&self, mut dispatch: Dispatch<'a>) -> Dispatch<'a> {
        dispatch.constants.extend(self.constants);
        let [c, bias, residual] = self.terms;
        dispatch.read(4, c).read(5, bias).read(6, residual).write(8, self.out)
    }
}
