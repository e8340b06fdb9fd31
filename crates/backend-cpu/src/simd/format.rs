//! How the values in memory become lanes, and back.

use super::{LINE, Scalar, Vector, Vector16};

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
        const { assert!(Self::SIZE == size_of::<V::Scalar>(), "16-bit values are widened first") };
        // SAFETY: the caller vouches for the processor and the memory.
        unsafe { V::splat(from.cast::<V::Scalar>().read_unaligned()) }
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
            move_values(
                [from.cast_mut(), line.as_mut_ptr()],
                [stride, Self::SIZE],
                count,
                Self::SIZE,
            );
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
            move_values([line.as_mut_ptr(), to], [Self::SIZE, stride], count, Self::SIZE);
        }
    }
}

/// Copies `count` values of `size` bytes between two strided runs.
#[inline(never)]
unsafe fn move_values([from, to]: [*mut u8; 2], strides: [usize; 2], count: usize, size: usize) {
    for index in 0..count {
        // SAFETY: the caller vouches for both runs.
        unsafe {
            let (from, to) = (from.add(index * strides[0]), to.add(index * strides[1]));
            match size {
                2 => to.cast::<[u8; 2]>().write(from.cast::<[u8; 2]>().read()),
                4 => to.cast::<[u8; 4]>().write(from.cast::<[u8; 4]>().read()),
                _ => to.cast::<[u8; 8]>().write(from.cast::<[u8; 8]>().read()),
            }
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
