//! How the values in memory become lanes, and back.

use super::{Grid, LINE, Scalar, Vector, Vector16};

/// A type of value in memory, under the safety rules of [`Vector`].
pub trait Format<V: Vector> {
    /// Bytes for one lane.
    const SIZE: usize;
    /// How many steps along K one lane holds.
    const DEPTH: usize = 1;
    /// Whether packed 2:4 weights keep the two values of a group side by side.
    const PAIRED: bool = false;

    unsafe fn load(from: *const u8, count: usize) -> V;
    unsafe fn store(values: V, to: *mut u8, count: usize);

    /// One lane's worth in every lane.
    #[inline(always)]
    unsafe fn splat(from: *const u8) -> V {
        // SAFETY: the caller vouches for the processor and the memory, and a vector starts with its
        // first lane.
        unsafe {
            V::splat(if Self::SIZE == size_of::<V::Scalar>() {
                from.cast::<V::Scalar>().read_unaligned()
            } else {
                std::mem::transmute_copy(&Self::load(from, 1))
            })
        }
    }

    /// In each lane, the part of the group of four at `group` that its lowest bits name.
    #[inline(always)]
    unsafe fn pick(positions: V, group: *const u8) -> V {
        // SAFETY: the caller vouches for the memory.
        unsafe { positions.pick(group) }
    }

    /// `sum` plus the products of what each lane holds.
    #[inline(always)]
    unsafe fn accumulate(sum: V, left: V, right: V) -> V {
        left.mul_add(right, sum)
    }

    /// As [`load`](Self::load), for values that lie `stride` bytes apart.
    #[inline(always)]
    unsafe fn gather(from: *const u8, stride: usize, count: usize) -> V {
        // SAFETY: the caller vouches for the memory, and a line holds any vector's values.
        unsafe {
            if stride == Self::SIZE {
                return Self::load(from, count);
            }
            let mut line = [0; LINE];
            let row = |start, column| Grid { start, row: 0, column };
            let grids = [row(from.cast_mut(), stride), row(line.as_mut_ptr(), Self::SIZE)];
            move_values(grids, [1, count], Self::SIZE);
            Self::load(line.as_ptr(), V::LANES)
        }
    }

    /// As [`store`](Self::store), for values that lie `stride` bytes apart.
    #[inline(always)]
    unsafe fn scatter(values: V, to: *mut u8, stride: usize, count: usize) {
        // SAFETY: the caller vouches for the memory, and a line holds any vector's values.
        unsafe {
            if stride == Self::SIZE {
                return Self::store(values, to, count);
            }
            let mut line = [0; LINE];
            Self::store(values, line.as_mut_ptr(), V::LANES);
            let row = |start, column| Grid { start, row: 0, column };
            let grids = [row(line.as_mut_ptr(), Self::SIZE), row(to, stride)];
            move_values(grids, [1, count], Self::SIZE);
        }
    }
}

/// Copies `shape` values of `size` bytes, one at a time, between two grids that hold them.
#[inline(always)]
pub unsafe fn move_values(grids: [Grid; 2], shape: [usize; 2], size: usize) {
    #[inline(never)]
    unsafe fn of<T>([from, to]: [Grid; 2], [rows, columns]: [usize; 2]) {
        for row in 0..rows {
            for column in 0..columns {
                // SAFETY: the caller vouches for both grids.
                unsafe {
                    let value = from.at(row, column).cast::<T>().read_unaligned();
                    to.at(row, column).cast::<T>().write_unaligned(value);
                }
            }
        }
    }
    // SAFETY: the caller's promises carry over.
    unsafe {
        match size {
            2 => of::<u16>(grids, shape),
            4 => of::<u32>(grids, shape),
            _ => of::<u64>(grids, shape),
        }
    }
}

/// The vector's own scalar, bit for bit.
pub struct Native;

impl<V: Vector> Format<V> for Native {
    const SIZE: usize = V::Scalar::BITS as usize / 8;

    #[inline(always)]
    unsafe fn load(from: *const u8, count: usize) -> V {
        // SAFETY: the caller's promises carry over.
        unsafe { V::load(from, count) }
    }

    #[inline(always)]
    unsafe fn store(values: V, to: *mut u8, count: usize) {
        // SAFETY: the caller's promises carry over.
        unsafe { values.store(to, count) }
    }
}

/// `f16`, rounded to nearest when stored.
pub struct F16;

impl<V: Vector16> Format<V> for F16 {
    const SIZE: usize = 2;

    #[inline(always)]
    unsafe fn load(from: *const u8, count: usize) -> V {
        // SAFETY: the caller's promises carry over.
        unsafe { V::load_f16(from, count) }
    }

    #[inline(always)]
    unsafe fn store(values: V, to: *mut u8, count: usize) {
        // SAFETY: the caller's promises carry over.
        unsafe { values.store_f16(to, count) }
    }
}

/// Any 16 bits, unchanged in the high half of a lane. There they keep their sign and their order
/// by magnitude, and a `bf16` keeps its value.
pub struct High16<const PAIRED: bool>;

impl<V: Vector16, const PAIRED: bool> Format<V> for High16<PAIRED> {
    const SIZE: usize = 2;
    const PAIRED: bool = PAIRED;

    #[inline(always)]
    unsafe fn load(from: *const u8, count: usize) -> V {
        // SAFETY: the caller's promises carry over.
        unsafe { V::load_u16(from, count).shift_left(16) }
    }

    #[inline(always)]
    unsafe fn store(values: V, to: *mut u8, count: usize) {
        // SAFETY: the caller's promises carry over.
        unsafe { values.shift_right(16).store_u16(to, count) }
    }
}

/// `bf16`, rounded to nearest when stored.
pub struct Bf16;

impl<V: Vector16> Format<V> for Bf16 {
    const SIZE: usize = 2;
    const PAIRED: bool = true;

    #[inline(always)]
    unsafe fn load(from: *const u8, count: usize) -> V {
        // SAFETY: the caller's promises carry over.
        unsafe { High16::<true>::load(from, count) }
    }

    #[inline(always)]
    unsafe fn store(values: V, to: *mut u8, count: usize) {
        // Adds 0x7FFF, and 1 more if the kept half is odd, so that ties go to even.
        let odd = values.shift_right(16).and(values.splat_bits(1));
        let rounded = values.sub_bits(values.splat_bits(0x7FFFu64.wrapping_neg()).sub_bits(odd));
        let is_nan = values.splat_bits(f32::INFINITY.bits()).sub_bits(values.abs());
        let kept = is_nan.by_sign(values.splat_bits(f32::NAN.bits()), rounded);
        // SAFETY: the caller's promises carry over.
        unsafe { High16::<true>::store(kept, to, count) }
    }
}
