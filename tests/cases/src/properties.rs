//! Random calls against the naive references: each kind alone, and all at once from many threads.
//!
//! A case is a function of its seed. `SPARSEFUSE_CASES` and `SPARSEFUSE_SEED` choose the seeds.

use std::ops::Range;
use std::sync::Arc;

use sparsefuse_core::Result;

use crate::report::Report;
use crate::runner::{Cost, Group, Typed};
use crate::values::pick;

const DEFAULT_CASES: u64 = 60;
const CASES_PER_LINE: u64 = 1000;
const THREADS: u64 = 16;
const SOAK_ROUNDS: u64 = 20;
const SOAK_CASES: u64 = 100_000;

/// The allocator's own slack. A leak of 300 bytes in each case of a soak passes it.
const MOST_GROWTH_BYTES: usize = 16 << 20;

/// Draws a call whose extents reach the given one, and checks it, unless the device lacks its type.
pub type Property = Arc<dyn Fn(usize, &mut Report) + Send + Sync>;

/// The bytes that a device has lent out, where the process's own memory does not show them.
pub type MemoryInUse = Box<dyn Fn() -> Result<usize> + Send>;

/// From 1 to `largest`, as likely in each octave. Many are multiples of 8, as fast paths need.
pub fn extent(largest: usize) -> usize {
    let extent = (largest as f64 + 1.0).powf(fastrand::f64()) as usize;
    extent.next_multiple_of(pick(&[1, 1, 1, 8, 8, 32]).min(largest.max(1)))
}

/// True once in `times`.
pub fn one_in(times: u32) -> bool {
    fastrand::u32(..times) == 0
}

/// Turns a few of `values` into zeros, infinities and NaN.
pub fn add_special_values(values: &mut [f64]) {
    for _ in 0..fastrand::usize(1..=3).min(values.len()) {
        values[fastrand::usize(..values.len())] =
            pick(&[0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN]);
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

fn seeds(default_cases: u64) -> Range<u64> {
    let first = setting("SPARSEFUSE_SEED", 0);
    first..first + setting("SPARSEFUSE_CASES", default_cases)
}

fn check_each(seeds: impl Iterator<Item = u64>, report: &mut Report, check: impl Fn(&mut Report)) {
    for seed in seeds {
        let mut case = Report::new(format!("{}, seed {seed}", report.name()));
        fastrand::seed(seed);
        check(&mut case);
        report.absorb(case);
        if report.has_shown_enough() {
            return;
        }
    }
}

impl Group<'_> {
    /// Adds `properties::<name>::<dtype>`, and makes it one of the calls that the threads mix.
    ///
    /// `check` draws one call with extents up to its last argument, and checks it.
    pub fn add_property<S: ?Sized + Send + Sync + 'static>(
        &mut self,
        name: &str,
        typed: &Arc<Typed<S>>,
        check: fn(&Typed<S>, &mut Report, usize),
    ) {
        self.add_typed(&format!("properties::{name}"), Cost::Light, typed, move |typed, report| {
            check_each(seeds(DEFAULT_CASES), report, |report| {
                // The same seed gives each type another case.
                fastrand::seed(fastrand::u64(..) ^ typed.dtype as u64);
                check(typed, report, pick(&[40, 300, 2000]));
            });
        });
        let typed = typed.clone();
        self.properties.push(Arc::new(move |largest, report| {
            if typed.refusal().is_none() {
                check(&typed, report, largest);
            }
        }));
    }

    /// Adds the tests in which sixteen threads mix every property added so far.
    pub fn add_threads(&mut self, in_use: MemoryInUse) {
        let properties = self.properties.clone();
        let mixed = move |report: &mut Report| {
            let all = seeds(4 * DEFAULT_CASES);
            for start in all.clone().step_by(CASES_PER_LINE as usize) {
                if start > all.start {
                    eprintln!("{}: {} cases done", report.name(), start - all.start);
                }
                mix(&properties, start..all.end.min(start + CASES_PER_LINE), 300, report);
            }
            Ok(None)
        };
        self.add("threads::mixed", Cost::Light, Box::new(mixed));
        let properties = self.properties.clone();
        let soak = move |report: &mut Report| soak(&properties, &in_use, report);
        self.add("threads::soak", Cost::Huge, Box::new(soak));
    }
}

fn mix(properties: &[Property], seeds: Range<u64>, largest: usize, report: &mut Report) {
    let name = report.name().to_owned();
    let work = |thread| {
        let mut report = Report::new(name.clone());
        let seeds = (seeds.start + thread..seeds.end).step_by(THREADS as usize);
        check_each(seeds, &mut report, |report| {
            properties[fastrand::usize(..properties.len())](largest, report);
        });
        report
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..THREADS).map(|thread| scope.spawn(move || work(thread))).collect();
        threads
            .into_iter()
            .for_each(|thread| report.absorb(thread.join().expect("no call panics")));
    });
}

/// Every round makes the same calls, so pools and caches are full once the first few are over.
fn soak(
    properties: &[Property],
    in_use: &MemoryInUse,
    report: &mut Report,
) -> Result<Option<String>> {
    let all = seeds(SOAK_CASES);
    let round = all.start..all.start + (all.end - all.start) / SOAK_ROUNDS;
    let mut levels = Vec::new();
    for _ in 0..SOAK_ROUNDS {
        mix(properties, round.clone(), 48, report);
        let Some(resident) = resident_bytes() else {
            return Ok(Some("the system does not report resident memory".into()));
        };
        let level = [resident, in_use()?];
        eprintln!("{}: host and device bytes {level:?}", report.name());
        levels.push(level);
    }
    let [early, late] = [levels[levels.len() / 4], levels[levels.len() - 1]];
    let flat = early.iter().zip(late).all(|(early, late)| late <= early + MOST_GROWTH_BYTES);
    report.expect(flat, format_args!("memory stays flat from {early:?} to {late:?}"));
    Ok(None)
}

fn resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes = status.split_whitespace().skip_while(|&word| word != "VmRSS:").nth(1)?;
    Some(kilobytes.parse::<usize>().ok()? << 10)
}
