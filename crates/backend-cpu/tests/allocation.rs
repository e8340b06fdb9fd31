//! Small products allocate nothing, not even on a first call, and so start no thread pool.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use sparsefuse_backend_cpu::prelude::*;
use sparsefuse_core::with_element;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises carry over.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises carry over.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn check<T: Element>([m, n, k]: [usize; 3]) {
    let device = Cpu::new();
    let zeros = |shape: &[usize]| device.zeros::<T>(shape).unwrap();
    let (x, w, bias, mut out) = (zeros(&[m, k]), zeros(&[n, k]), zeros(&[n]), zeros(&[m, n]));
    let (prepacked, sparse) = (device.prepack(&w).unwrap(), device.prune24(&w).run().unwrap());
    for weights in [w.t().into(), prepacked.t(), sparse.t()] {
        let before = ALLOCATIONS.get();
        device
            .matmul(&x, weights)
            .bias(&bias)
            .activation(Activation::Gelu)
            .add_into(&mut out)
            .unwrap();
        assert_eq!(ALLOCATIONS.get(), before, "{} {m}x{n}x{k}", T::DTYPE);
    }

    let identity = device.upload_csr(&CsrMatrix::identity(n).unwrap()).unwrap();
    let (product, mut out) = (device.spmm(&identity, &w).residual(&w), zeros(&[n, k]));
    product.run_into(&mut out).unwrap();
    let before = ALLOCATIONS.get();
    product.run_into(&mut out).unwrap();
    assert_eq!(ALLOCATIONS.get(), before, "a repeated CSR product in {}", T::DTYPE);
}

#[test]
fn small_products_allocate_nothing() {
    for dtype in DType::ALL {
        // On NEON's two lanes of f64, 32 cubed takes long enough to be shared between threads.
        let side = if dtype == DType::F64 && cfg!(target_arch = "aarch64") { 24 } else { 32 };
        for extents in [[8, 8, 8], [1, 100, 100], [17, 33, 29], [side; 3]] {
            with_element!(dtype, T => check::<T>(extents));
        }
    }
}
