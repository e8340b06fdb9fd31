//! 2:4 storage and its conversions. `kernels/cuda/sparse24/layout.cuh` describes the layout.

use std::marker::PhantomData;

use cudarc::driver::CudaSlice;
use sparsefuse_core::ops::{Exchange, Matrix, MatrixMut, Packed, Ranking, Sparse24Ops};
use sparsefuse_core::{Device, Element, Error, Result};
use sparsefuse_kernels::SPARSE24;

use crate::Cuda;
use crate::call::Call;
use crate::gemm::{Strided, extent};
use crate::launch::Launch;

/// The bytes of 64 x 64 weights of `size` bytes each: the kept half, and four bits per group.
pub(crate) const fn block_bytes(size: usize) -> usize {
    64 * 32 * size + 512
}

fn block_count([n, k]: [usize; 2]) -> Result<u32> {
    let blocks = extent("N", n)?.div_ceil(64) as usize * extent("K", k)?.div_ceil(64) as usize;
    let fitting = u32::try_from(blocks).ok().filter(|&blocks| blocks < 1 << 31);
    fitting.ok_or_else(|| Error::out_of_memory::<u8>(blocks.saturating_mul(block_bytes(2))))
}

/// 2:4 weights on a CUDA device, in the order that its tensor cores read.
pub struct CudaPacked24<T> {
    pub(crate) blocks: CudaSlice<u8>,
    shape: [usize; 2],
    element: PhantomData<T>,
}

impl<T: Element> CudaPacked24<T> {
    /// Every byte must be written before a product reads it.
    fn allocate(device: &Cuda, shape: [usize; 2]) -> Result<Self> {
        let blocks = device.allocate(block_count(shape)? as usize * block_bytes(size_of::<T>()))?;
        Ok(Self { blocks, shape, element: PhantomData })
    }

    /// From one 64 rows to the next.
    pub(crate) fn slab_bytes(&self) -> usize {
        self.shape[1].div_ceil(64) * block_bytes(size_of::<T>())
    }
}

impl<T: Element> Packed for CudaPacked24<T> {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }
}

/// The parameter of every kernel in `sparse24.cu`.
#[derive(Default)]
#[repr(C)]
struct Conversion {
    dense: Strided,
    guide: Strided,
    packed: u64,
    crowded: u64,
    n: u32,
    k: u32,
    ranking: u32,
    vectors: u32,
}

impl Conversion {
    /// # Safety
    /// The call may access what the kernel `name` needs of the addresses, for weights of `shape`.
    unsafe fn launch<T: Element>(
        self,
        call: &mut Call<'_>,
        name: &str,
        shape: [usize; 2],
    ) -> Result<()> {
        let launch = Launch::new(block_count(shape)?, 256);
        let kernel = call.kernel(&SPARSE24, format_args!("{name}_{}", T::DTYPE))?;
        let vectors = self.dense.has_aligned_rows(4, size_of::<T>()).into();
        // SAFETY: as the caller promises.
        unsafe {
            call.launch(
                kernel,
                launch,
                &Self { n: shape[0] as u32, k: shape[1] as u32, vectors, ..self },
            )
        }
    }
}

/// Ends each write to 2:4 storage, since products read it before they wait for the kernel before them.
fn settle(call: &mut Call<'_>) -> Result<()> {
    let kernel = call.kernel(&SPARSE24, "settle")?;
    // SAFETY: the kernel takes one int and does nothing.
    unsafe { call.launch(kernel, Launch::new(1, 32), &0i32) }
}

/// Values and metadata words in a row of the exchange format.
fn exchange_widths(k: usize) -> (usize, usize) {
    (2 * k.div_ceil(4), k.div_ceil(32))
}

/// The exchange format's arrays. The kernels take the metadata as 16-bit halves.
fn exchange(values: u64, metadata: u64, packed: u64, k: usize) -> Conversion {
    let (value_width, words) = exchange_widths(k);
    let (dense, guide) = (Strided::rows(values, value_width), Strided::rows(metadata, 2 * words));
    Conversion { dense, guide, packed, ..Conversion::default() }
}

impl Sparse24Ops for Cuda {
    fn launch_prune24<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
        ranking: Ranking<'_, T, Self>,
    ) -> Result<CudaPacked24<T>> {
        let mut out = CudaPacked24::allocate(self, dense.shape)?;
        self.launch_prune24_into(dense, ranking, &mut out)?;
        Ok(out)
    }

    fn launch_prune24_into<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
        ranking: Ranking<'_, T, Self>,
        out: &mut CudaPacked24<T>,
    ) -> Result<()> {
        let mut call = self.call()?;
        let (ranking, guide) = match &ranking {
            Ranking::Magnitude => (0, Strided::default()),
            Ranking::ColumnScales(scales) => {
                (1, Strided::read(&mut call, "column_scales", scales)?)
            }
            Ranking::Scores(scores) => (2, Strided::read(&mut call, "scores", scores)?),
            Ranking::Mask(mask) => (3, Strided::read(&mut call, "mask", mask)?),
            Ranking::Unchanged => (4, Strided::default()),
        };
        let conversion = Conversion {
            dense: Strided::read(&mut call, "weights", &dense.elements)?,
            packed: call.write("out", &mut out.blocks)?,
            guide,
            ranking,
            ..Conversion::default()
        };
        // SAFETY: the builder has checked that all the operands have this shape.
        unsafe { conversion.launch::<T>(&mut call, "prune", dense.shape) }?;
        settle(&mut call)
    }

    fn find_crowded_group<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
    ) -> Result<Option<[usize; 2]>> {
        let mut crowded = self.allocate_zeroed::<u64>(1)?;
        let mut call = self.call()?;
        let conversion = Conversion {
            dense: Strided::read(&mut call, "weights", &dense.elements)?,
            crowded: call.write("out", &mut crowded)?,
            ..Conversion::default()
        };
        // SAFETY: the builder has checked the matrix's bounds.
        unsafe { conversion.launch::<T>(&mut call, "find_crowded", dense.shape) }?;
        drop(call);
        let place = !self.download(&crowded, 1)?[0] as usize;
        Ok((place != usize::MAX).then_some([place >> 32, place & 0xFFFF_FFFF]))
    }

    fn launch_decompress24<T: Element>(
        &self,
        packed: &CudaPacked24<T>,
        out: MatrixMut<'_, T, Self>,
    ) -> Result<()> {
        let mut call = self.call()?;
        let conversion = Conversion {
            packed: call.read("weights", &packed.blocks)?,
            dense: Strided::new::<T>(call.write("out", out.elements.memory)?, out.elements.at),
            ..Conversion::default()
        };
        // SAFETY: the builder has checked that the output has this shape.
        unsafe { conversion.launch::<T>(&mut call, "decompress", packed.shape) }
    }

    fn pack_exchange<T: Element>(&self, weights: Exchange<'_, T>) -> Result<CudaPacked24<T>> {
        let mut packed = CudaPacked24::allocate(self, weights.shape)?;
        let (values, metadata) =
            (self.buffer_from(weights.values)?, self.buffer_from(weights.metadata)?);
        let mut call = self.call()?;
        let conversion = exchange(
            call.read("values", &values)?,
            call.read("metadata", &metadata)?,
            call.write("out", &mut packed.blocks)?,
            weights.shape[1],
        );
        // SAFETY: the arrays are valid for this shape.
        unsafe { conversion.launch::<T>(&mut call, "from_exchange", weights.shape) }?;
        settle(&mut call)?;
        drop(call);
        Ok(packed)
    }

    fn unpack_exchange<T: Element>(&self, packed: &CudaPacked24<T>) -> Result<(Vec<T>, Vec<u32>)> {
        let [n, k] = packed.shape;
        let (value_width, words) = exchange_widths(k);
        let (mut values, mut metadata) =
            (self.allocate(n * value_width)?, self.allocate(n * words)?);
        let mut call = self.call()?;
        let conversion = exchange(
            call.write("values", &mut values)?,
            call.write("metadata", &mut metadata)?,
            call.read("weights", &packed.blocks)?,
            k,
        );
        // SAFETY: the arrays have the exchange format's sizes.
        unsafe { conversion.launch::<T>(&mut call, "to_exchange", packed.shape) }?;
        drop(call);
        Ok((self.download(&values, n * value_width)?, self.download(&metadata, n * words)?))
    }
}
