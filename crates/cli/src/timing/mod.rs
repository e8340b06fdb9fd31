//! How sparsefuse is timed: random normal data, weights that rotate past the caches, a warm-up,
//! the median, and a check of the result against the naive reference.
//!
//! ```
//! use sparsefuse_cli::timing::{MatmulCase, Method, WeightForm};
//!
//! let device = &sparsefuse::Cpu::new();
//! let case = MatmulCase { weights: WeightForm::Sparse24, ..MatmulCase::new(16, 64, 128) };
//! let timed = case.time::<f32, _>(device, Method::default())?;
//! println!("{}: {:.1} µs", timed.kernel, timed.median_us);
//! # Ok::<(), sparsefuse::Error>(())
//! ```

mod matmul;
mod method;
mod normal;
mod prune;
mod spgemm;

pub use matmul::{MatmulCase, MatmulTiming, Stored, WeightForm};
pub use method::Method;
pub use normal::NormalMatrix;
pub use prune::{PruneTiming, time_prune};
pub use spgemm::{SpgemmTiming, time_spgemm};

use sparsefuse::Error;

/// How many rows, and how many columns, a check samples.
const SAMPLED: usize = 16;

/// All of a short extent; of a long one, both ends and random places between.
fn sampled(extent: usize) -> Vec<usize> {
    if extent <= SAMPLED {
        return (0..extent).collect();
    }
    let mut random = fastrand::Rng::with_seed(extent as u64);
    (2..SAMPLED).map(|_| random.usize(..extent)).chain([0, extent - 1]).collect()
}

fn wrong_result(place: std::fmt::Arguments<'_>) -> Error {
    Error::Device(format!("the result differs from the reference {place}"))
}
