//! 128-bit vectors on AArch64.

use std::arch::aarch64::{
    vreinterpretq_f32_u32 as floats32, vreinterpretq_f64_u64 as floats64,
    vreinterpretq_u32_f32 as bits32, vreinterpretq_u64_f64 as bits64, *,
};

use super::{Routine, Vector, Vector16, in_order, intrinsics, read_first, write_first};

pub type F32 = float32x4_t;
pub type F64 = float64x2_t;

pub fn is_supported() -> bool {
    std::arch::is_aarch64_feature_detected!("neon")
}

/// Runs `R` on a processor that [`is_supported`].
#[target_feature(enable = "neon")]
pub unsafe fn enter<R: Routine>(args: &R::Args) {
    // SAFETY: the caller's promises carry over.
    unsafe { R::run(args) }
}

impl Vector for F32 {
    type Scalar = f32;

    in_order!(F32, vreg, "neon");

    intrinsics! {
        unsafe fn splat(value: f32) -> Self { vdupq_n_f32(value) }
        unsafe fn load(from: *const u8, count: usize) -> Self { read_first(from, 4 * count) }
        unsafe fn store(self, to: *mut u8, count: usize) { write_first(self, to, 4 * count) }
        unsafe fn pick(self, group: *const u8) -> Self {
            let positions = vandq_u32(bits32(self), vdupq_n_u32(3));
            let bytes = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), positions, 0x0404_0404);
            vreinterpretq_f32_u8(vqtbl1q_u8(vld1q_u8(group), vreinterpretq_u8_u32(bytes)))
        }
        fn add(self, other: Self) -> Self { vaddq_f32(self, other) }
        fn sub(self, other: Self) -> Self { vsubq_f32(self, other) }
        fn mul(self, other: Self) -> Self { vmulq_f32(self, other) }
        fn div(self, other: Self) -> Self { vdivq_f32(self, other) }
        fn mul_add(self, factor: Self, term: Self) -> Self { vfmaq_f32(term, self, factor) }
        fn at_least(self, floor: Self) -> Self { vmaxq_f32(self, floor) }
        fn at_most(self, ceiling: Self) -> Self { vminq_f32(self, ceiling) }
        fn and(self, other: Self) -> Self { floats32(vandq_u32(bits32(self), bits32(other))) }
        fn or(self, other: Self) -> Self { floats32(vorrq_u32(bits32(self), bits32(other))) }
        fn xor(self, other: Self) -> Self { floats32(veorq_u32(bits32(self), bits32(other))) }
        fn sub_bits(self, other: Self) -> Self { floats32(vsubq_u32(bits32(self), bits32(other))) }
        fn shift_left(self, count: u32) -> Self {
            floats32(vshlq_u32(bits32(self), vdupq_n_s32(count as i32)))
        }
        fn shift_right(self, count: u32) -> Self {
            floats32(vshlq_u32(bits32(self), vdupq_n_s32(-(count as i32))))
        }
        fn by_sign(self, set: Self, clear: Self) -> Self {
            vbslq_f32(vcltzq_s32(vreinterpretq_s32_f32(self)), set, clear)
        }
    }

    #[inline(always)]
    fn trade<const WIDTH: usize>(self, other: Self) -> [Self; 2] {
        // SAFETY: `self` proves that the processor has NEON.
        unsafe {
            if WIDTH == 1 {
                return [vtrn1q_f32(self, other), vtrn2q_f32(self, other)];
            }
            let [low, high] = vreinterpretq_f64_f32(self).trade::<1>(vreinterpretq_f64_f32(other));
            [vreinterpretq_f32_f64(low), vreinterpretq_f32_f64(high)]
        }
    }
}

impl Vector for F64 {
    type Scalar = f64;

    in_order!(F64, vreg, "neon");

    intrinsics! {
        unsafe fn splat(value: f64) -> Self { vdupq_n_f64(value) }
        unsafe fn load(from: *const u8, count: usize) -> Self { read_first(from, 8 * count) }
        unsafe fn store(self, to: *mut u8, count: usize) { write_first(self, to, 8 * count) }
        unsafe fn pick(self, group: *const u8) -> Self {
            let positions = vandq_u32(vreinterpretq_u32_f64(self), vdupq_n_u32(3));
            let offsets = vreinterpretq_u32_u64(vdupq_n_u64(0x0706_0504_0302_0100));
            let bytes = vmlaq_n_u32(offsets, vtrn1q_u32(positions, positions), 0x0808_0808);
            vreinterpretq_f64_u8(vqtbl2q_u8(vld1q_u8_x2(group), vreinterpretq_u8_u32(bytes)))
        }
        fn add(self, other: Self) -> Self { vaddq_f64(self, other) }
        fn sub(self, other: Self) -> Self { vsubq_f64(self, other) }
        fn mul(self, other: Self) -> Self { vmulq_f64(self, other) }
        fn div(self, other: Self) -> Self { vdivq_f64(self, other) }
        fn mul_add(self, factor: Self, term: Self) -> Self { vfmaq_f64(term, self, factor) }
        fn at_least(self, floor: Self) -> Self { vmaxq_f64(self, floor) }
        fn at_most(self, ceiling: Self) -> Self { vminq_f64(self, ceiling) }
        fn and(self, other: Self) -> Self { floats64(vandq_u64(bits64(self), bits64(other))) }
        fn or(self, other: Self) -> Self { floats64(vorrq_u64(bits64(self), bits64(other))) }
        fn xor(self, other: Self) -> Self { floats64(veorq_u64(bits64(self), bits64(other))) }
        fn sub_bits(self, other: Self) -> Self { floats64(vsubq_u64(bits64(self), bits64(other))) }
        fn shift_left(self, count: u32) -> Self {
            floats64(vshlq_u64(bits64(self), vdupq_n_s64(count as i64)))
        }
        fn shift_right(self, count: u32) -> Self {
            floats64(vshlq_u64(bits64(self), vdupq_n_s64(-(count as i64))))
        }
        fn by_sign(self, set: Self, clear: Self) -> Self {
            vbslq_f64(vcltzq_s64(vreinterpretq_s64_f64(self)), set, clear)
        }
    }

    #[inline(always)]
    fn trade<const WIDTH: usize>(self, other: Self) -> [Self; 2] {
        // SAFETY: `self` proves that the processor has NEON.
        unsafe { [vtrn1q_f64(self, other), vtrn2q_f64(self, other)] }
    }
}

impl Vector16 for F32 {
    intrinsics! {
        unsafe fn load_f16(from: *const u8, count: usize) -> Self {
            vcvt_f32_f16(vreinterpret_f16_u16(read_first(from, 2 * count)))
        }
        unsafe fn store_f16(self, to: *mut u8, count: usize) {
            write_first(vreinterpret_u16_f16(vcvt_f16_f32(self)), to, 2 * count)
        }
        unsafe fn load_u16(from: *const u8, count: usize) -> Self {
            floats32(vmovl_u16(read_first(from, 2 * count)))
        }
        unsafe fn store_u16(self, to: *mut u8, count: usize) {
            write_first(vmovn_u32(bits32(self)), to, 2 * count)
        }
    }
}
