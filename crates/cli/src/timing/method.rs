use std::time::{Duration, Instant};

use sparsefuse::{Device, DeviceKind, Result};

/// Calls slow enough to pass this in one rotation spend no time to speak of on cache misses.
const LONGEST_SAMPLE: Duration = Duration::from_millis(100);

/// A call this long is a round by itself, and needs no warm-up.
const LONG_CALL: Duration = Duration::from_millis(20);

const ROUND_SAMPLES: usize = 3;
const MAX_CALLS: usize = 1024;
const MAX_COPIES: usize = 256;

/// The settings of a measurement.
#[derive(Clone, Copy, Debug)]
pub struct Method {
    /// Calls rotate through enough copies of the weights to fill this many bytes, up to 256 copies.
    pub rotation_bytes: usize,
    /// The most samples to take.
    pub samples: usize,
    /// Long enough to hide the cost of starting a sample and of waiting for it.
    pub shortest_sample: Duration,
    /// A sample of calls that wait for their own work is the mean of as many as fill this time.
    pub shortest_blocking_sample: Duration,
    /// Fewer samples are taken, but at least three, where all of them would last longer than this.
    pub patience: Duration,
    /// Makes [`time_queued`](Self::time_queued) measure in short rounds, so that it can take turns
    /// with a peer. This is called with the microseconds of each, and says whether another follows.
    pub after_round: Option<fn(f64) -> bool>,
}

impl Default for Method {
    fn default() -> Self {
        Self {
            rotation_bytes: 256 << 20,
            samples: 15,
            shortest_sample: Duration::from_millis(3),
            shortest_blocking_sample: Duration::ZERO,
            patience: Duration::from_secs(1),
            after_round: None,
        }
    }
}

impl Method {
    /// The usual settings for a kind of device.
    ///
    /// CUDA's events make short samples exact. A long run would reach the card's power limit, and
    /// could not be compared with the short ones by which other libraries are timed. A CPU's first
    /// calls find its threads asleep, so there a short call is repeated, as other libraries' are.
    ///
    /// ```
    /// # use {sparsefuse::prelude::*, sparsefuse_cli::timing::*};
    /// assert!(Method::on(DeviceKind::Cuda).samples < Method::on(DeviceKind::Cpu).samples);
    /// ```
    pub fn on(kind: DeviceKind) -> Self {
        match kind {
            DeviceKind::Cuda => {
                Self { samples: 7, shortest_sample: Duration::from_micros(700), ..Self::default() }
            }
            DeviceKind::Cpu => {
                let usual = Self::default();
                Self { shortest_blocking_sample: usual.shortest_sample, ..usual }
            }
            _ => Self::default(),
        }
    }

    /// How many copies of an operand of `bytes` to rotate through.
    ///
    /// ```
    /// # use sparsefuse_cli::timing::*;
    /// assert_eq!(Method::default().copies(64 << 20), 4);
    /// ```
    pub fn copies(&self, bytes: usize) -> usize {
        self.rotation_bytes.div_ceil(bytes.max(1)).clamp(1, MAX_COPIES)
    }

    /// The median microseconds of `call`, which queues work on the copy that it is given.
    ///
    /// Each sample is a run of calls under [`Device::time`], whose rules `call` must keep.
    ///
    /// ```
    /// # use {sparsefuse::prelude::*, sparsefuse_cli::timing::*};
    /// # let dev = Cpu::new();
    /// let (x, mut out) = (dev.zeros::<f32>([8, 8])?, dev.zeros([8, 8])?);
    /// let mut square = |_| dev.matmul(&x, &x).run_into(&mut out);
    /// println!("{:.1} µs", Method::default().time_queued(&dev, 1, &mut square)?);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn time_queued(
        &self,
        device: &impl Device,
        copies: usize,
        call: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<f64> {
        let mut rotation = (0..copies.max(1)).cycle();
        let mut median_of = |samples: usize, calls: usize| {
            let mut run = || rotation.by_ref().take(calls).try_for_each(&mut *call);
            device.time(samples, &mut run).map(median)
        };
        let (mut calls, mut sample) = (1, median_of(1, 1)?);
        while calls < MAX_CALLS && sample < self.shortest_sample {
            let growth = 1.5 * self.shortest_sample.div_duration_f64(sample);
            calls = ((calls as f64 * growth).ceil() as usize).clamp(calls + 1, MAX_CALLS);
            sample = median_of(1, calls)?;
        }
        let call_time = sample / calls as u32;
        let whole_rotations = calls.next_multiple_of(copies.max(1));
        if call_time * whole_rotations as u32 <= LONGEST_SAMPLE {
            calls = whole_rotations;
        }
        let micros = |sample: Duration| sample.as_secs_f64() * 1e6 / calls as f64;
        let Some(after_round) = self.after_round else {
            return median_of(self.samples_of(call_time * calls as u32), calls).map(micros);
        };
        loop {
            let mut sample = median_of(1, 1)?;
            if calls > 1 || sample < LONG_CALL {
                sample = median_of(ROUND_SAMPLES, calls)?;
            }
            if !after_round(micros(sample)) {
                return Ok(micros(sample));
            }
        }
    }

    /// The median wall microseconds of `call`, which waits for its own work, and its last result.
    ///
    /// Each result is dropped before the next call starts, off the clock.
    ///
    /// ```
    /// # use {sparsefuse::prelude::*, sparsefuse_cli::timing::*};
    /// # let dev = Cpu::new();
    /// let a = dev.upload_csr(&CsrMatrix::<f32>::identity(8)?)?;
    /// let (_micros, entries) = Method::default().time_blocking(|| dev.spgemm(&a, &a).count())?;
    /// assert_eq!(entries, 8);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn time_blocking<R>(&self, mut call: impl FnMut() -> Result<R>) -> Result<(f64, R)> {
        let mut timed = || {
            let start = Instant::now();
            call().map(|result| (start.elapsed(), result))
        };
        let (warm_up, mut result) = timed()?;
        let mut times = vec![Duration::ZERO; self.samples_of(warm_up)];
        for time in &mut times {
            let mut calls = 0;
            while calls == 0 || *time < self.shortest_blocking_sample && calls < MAX_CALLS as u32 {
                drop(result);
                let (one, latest) = timed()?;
                (*time, calls, result) = (*time + one, calls + 1, latest);
            }
            *time /= calls;
        }
        Ok((median(times).as_secs_f64() * 1e6, result))
    }

    fn samples_of(&self, sample: Duration) -> usize {
        (self.patience.div_duration_f64(sample) as usize).max(3).min(self.samples.max(1))
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}
