//! Products of random shapes on pools of several sizes, so that every way to cut up the work runs.
//! Each operand ends at an unreadable page, so a vector that reaches past it is a fault.

#![cfg(unix)]

use memmap2::MmapMut;
use rayon::{ThreadPool, ThreadPoolBuilder};
use sparsefuse_backend_cpu::prelude::*;
use sparsefuse_core::with_element;

/// A multiple of any page size.
const GUARD_BYTES: usize = 64 << 10;

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }

    /// As likely to have few digits as many.
    fn extent(&mut self, bits: usize) -> usize {
        let limit = 2 << self.below(bits);
        1 + self.below(limit)
    }

    /// Small enough that every sum is exact.
    fn integers(&mut self, count: usize) -> Vec<i32> {
        (0..count).map(|_| self.below(5) as i32 - 2).collect()
    }
}

/// A matrix whose last element is the last readable one.
struct Guarded {
    mapping: MmapMut,
    bytes: usize,
    layout: Layout,
}

impl Guarded {
    fn new<T: Element>(values: &[i32], [rows, columns]: [usize; 2], transposed: bool) -> Self {
        let bytes = values.len() * size_of::<T>();
        let readable = bytes.next_multiple_of(GUARD_BYTES);
        let mut mapping = MmapMut::map_anon(readable + GUARD_BYTES).unwrap();
        // SAFETY: the pages belong to the mapping, and only a faulty kernel touches them.
        let status = unsafe {
            libc::mprotect(mapping[readable..].as_mut_ptr().cast(), GUARD_BYTES, libc::PROT_NONE)
        };
        assert_eq!(status, 0);
        let strides = if transposed { [1, rows] } else { [columns, 1] };
        let mut matrix =
            Self { mapping, bytes, layout: Layout::strided([rows, columns], strides).unwrap() };
        let memory = matrix.memory::<T>();
        for (index, &value) in values.iter().enumerate() {
            memory[index / columns * strides[0] + index % columns * strides[1]] =
                T::from_f64(value.into());
        }
        matrix
    }

    fn memory<T: Element>(&mut self) -> &mut [T] {
        let end = self.mapping.len() - GUARD_BYTES;
        bytemuck::cast_slice_mut(&mut self.mapping[end - self.bytes..end])
    }

    fn view<T: Element>(&mut self) -> View<'_, T, Cpu> {
        let layout = self.layout;
        Cpu::new().view(&*self.memory(), layout).unwrap()
    }
}

/// Returns the plans that ran.
fn check<T: Element>(random: &mut Random, pool: &ThreadPool, [m, n, k]: [usize; 3]) -> Vec<String> {
    let (a, mut w, earlier) =
        (random.integers(m * k), random.integers(n * k), random.integers(m * n));
    for group in w.chunks_mut(k).flat_map(|row| row.chunks_mut(4)) {
        let pruned = [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]][random.below(6)];
        pruned.into_iter().for_each(|position| {
            group.iter_mut().skip(position).take(1).for_each(|value| *value = 0)
        });
    }
    let products = a
        .chunks(k)
        .flat_map(|a| w.chunks(k).map(|w| a.iter().zip(w).map(|(a, w)| a * w).sum::<i32>()));
    // The product alone, added to the output with a bias, or gated by itself and then added.
    let (form, bias) = (random.below(3), random.integers(n));
    let terms = earlier.iter().zip(bias.iter().cycle());
    let results = products.zip(terms).map(|(sum, (earlier, bias))| match form {
        0 => sum,
        1 => sum + bias + earlier,
        _ => sum * sum + earlier,
    });
    let out_transposed = random.below(4) == 0;
    let mut expected = Guarded::new::<T>(&results.collect::<Vec<_>>(), [m, n], out_transposed);

    let device = Cpu::new();
    let mut a = Guarded::new::<T>(&a, [m, k], random.below(3) == 0);
    let mut w = Guarded::new::<T>(&w, [n, k], random.below(2) == 0);
    let mut bias = Guarded::new::<T>(&bias, [1, n], false);
    let bias = device.view::<T>(&*bias.memory(), Layout::packed([n]).unwrap()).unwrap();
    let (a, w) = (a.view::<T>(), w.view::<T>());
    let (prepacked, sparse) = (device.prepack(w).unwrap(), device.compress24(w).unwrap());
    let (kernels, mut plans) = (device.matmul_kernels(), Vec::new());
    for weights in [w.t().into(), prepacked.t(), sparse.t()] {
        for forced in [0, 1, 2, 3] {
            let mut product = device.matmul(a, weights);
            if forced > 0 {
                product = product.kernel(kernels[random.below(kernels.len())]);
            }
            if form == 1 {
                product = product.bias(bias);
            }
            if form == 2 {
                product = product.gated(weights);
            }
            let mut out = Guarded::new::<T>(&earlier, [m, n], out_transposed);
            let mut view = device.view_mut(out.memory::<T>(), expected.layout).unwrap();
            let plan = pool.install(|| product.explain(&mut view));
            plans.extend(plan.as_ref().ok().cloned());
            let run = || if form == 0 { product.run_into(view) } else { product.add_into(view) };
            match pool.install(run) {
                Err(Error::Unsupported(_)) if forced > 0 => {}
                result => {
                    result.unwrap();
                    assert!(
                        out.memory::<T>() == expected.memory::<T>(),
                        "{a:?} by {w:?} in {plan:?}"
                    );
                }
            }
        }
    }
    plans
}

#[test]
fn every_split_gives_the_exact_product_within_bounds() {
    let pools =
        [1, 3, 16].map(|threads| ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    let (mut random, mut plans) = (Random(1), Vec::new());
    for turn in 0..600 {
        let extents = std::iter::repeat_with(|| [11, 12, 13].map(|bits| random.extent(bits)))
            .find(|[m, n, k]| (m + 8) * (n + 8) * (k + 16) < 16 << 20)
            .unwrap();
        let pool = &pools[turn % 3];
        plans.extend(
            with_element!(DType::ALL[turn % 4], T => check::<T>(&mut random, pool, extents)),
        );
    }
    for path in ["outer lanes=M", "dot lanes=M", "segments", "permute24", "gather24", "small"] {
        assert!(plans.iter().any(|plan| plan.contains(path)), "no product ran with {path}");
    }
}

#[test]
fn refilling_narrow_or_shallow_weights_changes_their_product() {
    let device = Cpu::new();
    for [n, k] in [[3, 100], [100, 8]] {
        let filled = |value: f32, rows| device.upload(&vec![value; rows * k], [rows, k]).unwrap();
        let mut weights = device.prune24(&filled(1.0, n)).run().unwrap();
        device.refill24(&filled(2.0, n), &mut weights).unwrap();
        let product = device.matmul(&filled(1.0, 1), weights.t()).run().unwrap();
        assert_eq!(product.to_vec().unwrap(), vec![k as f32; n]);
    }
}
