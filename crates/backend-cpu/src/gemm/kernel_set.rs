//! Every routine that one instruction set has for one element type, and the choice among the sets.

use std::sync::LazyLock;

use sparsefuse_core::DType;

use super::copy::{Block, Copier};
use super::epilogue::{Finish, Sums};
use super::kernels::{Cover, Dot, Gather24, Outer, Permute24, Tile};
use super::pointwise::{Apply, Patch};
use crate::simd::{self, Bf16, F16, Grid, High16, LINE, Native, Portable};
use crate::sparse24::Chunk;
use crate::sparse24::kernels::{Emit, Expand, FindCrowded, Prune, Span};

/// A design of microkernel. [`kernels`](super::kernels) has a file for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Outer,
    Dot,
    Permute24,
    Gather24,
}

impl Method {
    pub const ALL: [Self; 4] = [Self::Outer, Self::Dot, Self::Permute24, Self::Gather24];
}

/// A microkernel for tiles of one shape.
pub struct Microkernel {
    pub rows: usize,
    /// From 1 to 4.
    pub cells: usize,
    pub run: unsafe fn(&Tile),
}

/// Microkernels of one design, from the fewest rows to the most, and then from the widest down.
pub type Family = &'static [Microkernel];

/// Only sets that the processor supports leave this module.
pub struct KernelSet {
    /// By [`Method`].
    names: [&'static str; 4],
    pub dtype: DType,
    /// Lanes in a vector.
    pub lanes: usize,
    /// The bytes of packed panels that the second-level cache of such a processor holds with ease.
    pub cache_bytes: usize,

    /// On panels of sums' type, or of pairs.
    pub outer: Family,
    /// On panels of elements, which they convert as they load.
    pub outer_on_elements: Family,
    /// On panels of sums' type and rows of elements, which they convert. Only for whole strips.
    pub outer_on_rows: Family,
    /// On rows of sums' type or of pairs, and on rows of elements.
    pub dot: Family,
    pub dot_on_rows: Family,
    pub permute24: Family,
    pub gather24: Family,
    pub finish: unsafe fn(&Sums),
    pub pointwise: unsafe fn(&Patch),

    /// Elements to the sums' type.
    pub widen: unsafe fn(&Block),
    /// Elements to lanes, keeping their bits.
    pub widen_bits: unsafe fn(&Block),
    pub copy_bits: unsafe fn(&Block),
    pub copy_sums: unsafe fn(&Block),
    /// Present if the microkernels multiply pairs of `bf16`.
    pub copy_pairs: Option<unsafe fn(&Block)>,

    pub prune: unsafe fn(&Span),
    pub expand: unsafe fn(&Span),
    pub find_crowded: unsafe fn(&Span),
    pub emit: unsafe fn(&Block),
}

/// The microkernels `$kernel<$vector, $formats.., rows, vectors>` for a list of `(rows, cells)`.
macro_rules! family {
    ($enter:ident, $kernel:ident<$vector:ty, $x:ty, $w:ty>, [$(($rows:literal, $cells:literal)),*]) => {
        &[$(Microkernel {
            rows: $rows,
            cells: $cells,
            run: $enter::<Cover<$kernel<$vector, $x, $w, $rows, { $cells * LINE / size_of::<$vector>() }>>>,
        }),*]
    };
}

macro_rules! dot_family {
    ($enter:ident, $vector:ty, $x:ty, $w:ty, [$($rows:literal),*]) => {
        &[$(Microkernel { rows: $rows, cells: 1, run: $enter::<Cover<Dot<$vector, $x, $w, $rows>>> }),*]
    };
}

macro_rules! names {
    ($name:literal) => {
        [
            concat!($name, "-outer"),
            concat!($name, "-dot"),
            concat!($name, "-permute24"),
            concat!($name, "-gather24"),
        ]
    };
}

/// The sets of one instruction set, in the order of [`DType::ALL`]. Tiles are `(rows, cells)`.
macro_rules! kernel_sets {
    ($name:literal, $enter:ident, $f32:ty, $f64:ty, $($tiles:tt)*) => {[
        kernel_sets!(@one $name, $enter, F16, $f32, F16, High16<false>, $($tiles)*),
        kernel_sets!(@one $name, $enter, BF16, $f32, Bf16, High16<true>, $($tiles)*),
        kernel_sets!(@one $name, $enter, F32, $f32, Native, Native, $($tiles)*),
        kernel_sets!(@one $name, $enter, F64, $f64, Native, Native, $($tiles)*),
    ]};
    (
        @one $name:literal, $enter:ident, $dtype:ident, $vector:ty, $format:ty, $bits:ty,
        cache_bytes: $cache_bytes:expr,
        finished_together: $together:literal,
        outer: $outer:tt,
        strips: $strips:tt,
        dot: $dot:tt,
        permute24: $permute24:tt,
        gather24: [$(($rows:literal, $cells:literal)),*],
    ) => {
        KernelSet {
            names: names!($name),
            dtype: DType::$dtype,
            lanes: <$vector as simd::Vector>::LANES,
            cache_bytes: $cache_bytes,
            outer: family!($enter, Outer<$vector, Native, Native>, $outer),
            outer_on_elements: family!($enter, Outer<$vector, Native, $format>, $outer),
            outer_on_rows: family!($enter, Outer<$vector, $format, Native>, $strips),
            dot: dot_family!($enter, $vector, Native, $format, $dot),
            dot_on_rows: dot_family!($enter, $vector, $format, $format, $dot),
            permute24: family!($enter, Permute24<$vector, Native, $format>, $permute24),
            gather24: &[$(Microkernel {
                rows: Chunk::new(DType::$dtype).rows(),
                cells: $cells,
                run: $enter::<Cover<Gather24<$vector, $format, $rows, { $cells * LINE / size_of::<$vector>() }>>>,
            }),*],
            finish: $enter::<Finish<$vector, $format, $together>>,
            pointwise: $enter::<Apply<$vector, $format>>,
            widen: $enter::<Copier<$vector, $format, Native>>,
            widen_bits: $enter::<Copier<$vector, $bits, Native>>,
            copy_bits: $enter::<Copier<$vector, $bits, $bits>>,
            copy_sums: $enter::<Copier<$vector, Native, Native>>,
            copy_pairs: None,
            prune: $enter::<Prune<$vector, $bits>>,
            expand: $enter::<Expand<$vector, $bits>>,
            find_crowded: $enter::<FindCrowded<$vector>>,
            emit: $enter::<Emit<$vector, $bits>>,
        }
    };
}

static PORTABLE: [KernelSet; 4] = {
    use simd::enter_portable as enter;
    kernel_sets! {
        "portable", enter, Portable<f32, 4>, Portable<f64, 2>,
        cache_bytes: 192 << 10,
        finished_together: 1,
        outer: [(2, 1)],
        strips: [(2, 1)],
        dot: [2],
        permute24: [(1, 1)],
        gather24: [(2, 1)],
    }
};

/// The sets that need more than the target's own instructions, best first.
#[cfg(target_arch = "x86_64")]
fn vector_sets() -> impl Iterator<Item = &'static KernelSet> {
    use simd::{avx2, avx512};

    const AVX512: [KernelSet; 4] = {
        use avx512::enter;
        kernel_sets! {
            "avx512", enter, avx512::F32, avx512::F64,
            cache_bytes: 512 << 10,
            finished_together: 4,
            outer: [(1, 4), (2, 4), (2, 3), (4, 4), (4, 2), (4, 1), (6, 4), (8, 3), (8, 2), (8, 1)],
            strips: [(8, 3), (8, 2), (8, 1)],
            dot: [1, 2, 4, 6],
            permute24: [(1, 4), (2, 4), (2, 2), (4, 4), (4, 2), (4, 1)],
            gather24: [(4, 4), (4, 3), (4, 2), (8, 1)],
        }
    };
    static AVX512_BF16: KernelSet = {
        use avx512::{Bf16Pairs as Pairs, F32, enter_bf16 as enter};
        let outer: Family = family!(enter, Outer<F32, Pairs, Pairs>, [(1, 4), (2, 4), (4, 4), (4, 1), (6, 4), (8, 3), (8, 2), (8, 1)]);
        let [_, plain, ..] = AVX512;
        KernelSet {
            names: names!("avx512bf16"),
            outer,
            outer_on_elements: &[],
            outer_on_rows: &[],
            dot: dot_family!(enter, F32, Pairs, Pairs, [1, 2, 4, 6]),
            dot_on_rows: &[],
            permute24: family!(enter, Permute24<F32, Pairs, Pairs>, [(1, 4), (2, 4), (2, 2), (4, 4), (4, 1), (8, 2), (8, 1)]),
            gather24: &[],
            copy_pairs: Some(enter::<super::copy::PairCopier<F32, High16<true>>>),
            ..plain
        }
    };
    static AVX2: [KernelSet; 4] = {
        use avx2::enter;
        kernel_sets! {
            "avx2", enter, avx2::F32, avx2::F64,
            cache_bytes: 192 << 10,
            finished_together: 4,
            outer: [(1, 4), (2, 2), (4, 1), (6, 1)],
            strips: [(6, 1)],
            dot: [1, 2],
            permute24: [(1, 2), (2, 1), (4, 1)],
            gather24: [(2, 3), (2, 2), (4, 1)],
        }
    };

    let only_if =
        |supported: bool, sets: &'static [KernelSet]| sets.iter().filter(move |_| supported);
    let (pairs, fast) = (std::slice::from_ref(&AVX512_BF16), avx512::has_bf16() && simd::is_amd());
    only_if(fast, pairs)
        .chain(only_if(avx512::is_supported(), &AVX512))
        .chain(only_if(avx512::has_bf16() && !fast, pairs))
        .chain(only_if(avx2::is_supported(), &AVX2))
}

#[cfg(target_arch = "aarch64")]
fn vector_sets() -> impl Iterator<Item = &'static KernelSet> {
    use simd::neon::{self, enter};

    static NEON: [KernelSet; 4] = kernel_sets! {
        "neon", enter, neon::F32, neon::F64,
        cache_bytes: 384 << 10,
        finished_together: 4,
        outer: [(1, 4), (2, 2), (4, 1), (6, 1)],
        strips: [(6, 1)],
        dot: [1, 2, 4, 6],
        permute24: [(1, 1), (2, 1), (4, 1)],
        gather24: [(2, 3), (2, 2), (4, 1)],
    };
    NEON.iter().filter(|_| neon::is_supported())
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn vector_sets() -> impl Iterator<Item = &'static KernelSet> {
    std::iter::empty()
}

/// The most sets that a processor supports for one element type.
const MAX_SETS: usize = 4;

impl KernelSet {
    /// The sets for `dtype` that this processor runs, best first.
    #[inline]
    pub fn supported(dtype: DType) -> impl Iterator<Item = &'static Self> {
        static SUPPORTED: LazyLock<[[Option<&KernelSet>; MAX_SETS]; 4]> = LazyLock::new(|| {
            DType::ALL.map(|dtype| {
                let mut sets = vector_sets().chain(&PORTABLE).filter(|set| set.dtype == dtype);
                std::array::from_fn(|_| sets.next())
            })
        });
        SUPPORTED[dtype as usize].iter().map_while(|set| *set)
    }

    pub fn best(dtype: DType) -> &'static Self {
        Self::supported(dtype).next().unwrap_or(&PORTABLE[dtype as usize])
    }

    /// The kernel's name, if this set has it.
    pub fn name(&self, method: Method) -> Option<&'static str> {
        (method != Method::Gather24 || !self.gather24.is_empty())
            .then_some(self.names[method as usize])
    }

    /// Values in a cell.
    #[inline]
    pub fn cell_width(&self) -> usize {
        Chunk::new(self.dtype).rows()
    }

    /// The cells that hold `values`.
    #[inline]
    pub fn cells(&self, values: usize) -> usize {
        (values + self.cell_width() - 1) >> self.cell_width().ilog2()
    }

    /// Whether elements are widened before they are multiplied.
    #[inline]
    pub fn converts(&self) -> bool {
        self.dtype.size() < self.sum_size() && self.copy_pairs.is_none()
    }

    /// Bytes in a sum.
    #[inline]
    pub fn sum_size(&self) -> usize {
        Chunk::new(self.dtype).word_bytes()
    }

    /// Covers `tile` with the best-fitting microkernels of `family`, and uses it up. It must keep its
    /// promises for them.
    #[inline]
    pub unsafe fn cover(&self, family: Family, tile: &mut Tile) {
        let width = self.cell_width();
        let mut cells = self.cells(tile.lane_count);
        let rows = tile.row_count.min(family[family.len() - 1].rows);
        for kernel in family.iter().filter(|kernel| kernel.rows >= rows) {
            let covered = match kernel.cells {
                // A last cell on its own is slow, so two narrower tiles are better.
                3 if cells % 3 == 1 => cells.saturating_sub(4),
                3 => cells - cells % 3,
                power_of_two => cells & !(power_of_two - 1),
            };
            if covered > 0 {
                let lanes = tile.lane_count;
                tile.lane_count = lanes.min(covered * width);
                // SAFETY: this is a part of the caller's tile, with a multiple of the kernel's cells.
                unsafe { (kernel.run)(tile) };
                cells -= covered;
                if cells == 0 {
                    return;
                }
                tile.lane_count = lanes;
                tile.skip(covered, covered * width);
            }
        }
    }

    /// A block of `[depth, lanes]` elements as panels where it lies, and how many of its steps are
    /// ragged, if `later_steps` follow it. In the others, the last cell's spare lanes read memory
    /// before the operand's last element, and their sums are never used.
    #[inline]
    pub fn in_place(
        &self,
        from: Grid,
        [depth, lanes]: [usize; 2],
        later_steps: usize,
    ) -> (Grid, usize) {
        let spare_bytes = (lanes.wrapping_neg() & (self.cell_width() - 1)) * self.dtype.size();
        let ragged = match from.row {
            _ if spare_bytes == 0 => 0,
            0 => depth,
            step => spare_bytes.div_ceil(step).saturating_sub(later_steps).min(depth),
        };
        (Grid { column: from.column.wrapping_mul(self.cell_width()), ..from }, ragged)
    }

    /// Copies a block whose rows run along K into panels: of pairs if this set multiplies those,
    /// and otherwise by `single`. The block must keep its promises for either.
    pub unsafe fn pack(&self, single: unsafe fn(&Block), block: &Block) {
        let &Block { from, to, shape: [depth, width] } = block;
        // SAFETY: the two calls for pairs share the block's rows between them.
        unsafe {
            let Some(copy_pairs) = self.copy_pairs else { return single(block) };
            // Pairs that already lie side by side move as single 32-bit values.
            let ready = if from.row == 2 { depth / 2 } else { 0 };
            (self.copy_sums)(&Block { from: Grid { row: 4, ..from }, to, shape: [ready, width] });
            let (from, to) = (from.from(2 * ready, 0), to.from(ready, 0));
            copy_pairs(&Block { from, to, shape: [depth - 2 * ready, width] });
        }
    }
}
