//! Shares independent tasks between the calling thread and its rayon pool.
//!
//! The caller works too, and never waits for a thread that has not started. So a pool that is asleep
//! or busy makes a call no slower than it is on one thread.

mod crew;

use std::ops::Range;

use crew::Crew;

/// A thread is worth waking for this many cycles of work.
const CYCLES_TO_WAKE: usize = 32_000;
/// A thread that still waits from the last call is worth using for this many.
const CYCLES_TO_SHARE: usize = 7_000;
/// Less than this many in all take about as long as handing them over.
const LEAST_SHARED_CYCLES: usize = 28_000;

/// How many threads are worth waking for about `cycles` of work. A small amount never starts a pool.
#[inline]
pub fn workers_for(cycles: usize) -> usize {
    at_most_the_pool(cycles / CYCLES_TO_WAKE)
}

#[inline]
fn at_most_the_pool(wanted: usize) -> usize {
    if wanted <= 1 { 1 } else { wanted.min(rayon::current_num_threads()) }
}

/// Calls `work(worker, task)` once for each task. Calls with the same `worker` never overlap.
#[inline]
pub fn run(workers: usize, tasks: usize, work: &(dyn Fn(usize, usize) + Sync)) {
    Team { workers, wakes: true }.run(tasks, work);
}

/// The threads that share one call.
#[derive(Clone, Copy)]
pub struct Team {
    pub workers: usize,
    /// Whether the call is worth waking them for. If not, only a run of such calls does.
    pub wakes: bool,
}

impl Team {
    /// For about `cycles` of work.
    #[inline]
    pub fn new(cycles: usize) -> Self {
        let shared = if cycles < LEAST_SHARED_CYCLES { 0 } else { cycles };
        let workers = at_most_the_pool(shared / CYCLES_TO_SHARE);
        Self { workers, wakes: cycles >= 2 * CYCLES_TO_WAKE }
    }

    /// As [`run`].
    #[inline]
    pub fn run(self, tasks: usize, work: &(dyn Fn(usize, usize) + Sync)) {
        let workers = self.workers.min(tasks);
        if workers <= 1 {
            (0..tasks).for_each(|task| work(0, task));
        } else {
            Crew::run(Self { workers, ..self }, tasks, work);
        }
    }
}

/// `range` in runs of `size`, the last one shorter.
#[inline]
pub fn blocks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let block = start..range.end.min(start + size);
        start = block.end;
        (!block.is_empty()).then_some(block)
    })
}

/// One of `parts` runs of `0..count` whose lengths differ by at most 1, the longer ones first.
#[inline]
pub fn even_part(count: usize, parts: usize, part: usize) -> Range<usize> {
    let (length, longer) = (count / parts, count % parts);
    let start = part * length + part.min(longer);
    start..start + length + usize::from(part < longer)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

    use rayon::prelude::*;

    use super::*;

    fn check(workers: usize, tasks: usize, nests: bool) {
        let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        let busy: Vec<_> = (0..workers).map(|_| AtomicBool::new(false)).collect();
        Team { workers, wakes: tasks.is_multiple_of(2) }.run(tasks, &|worker, task| {
            assert!(!busy[worker].swap(true, Relaxed));
            if nests {
                check(3, 4, false);
            }
            runs[task].fetch_add(1, Relaxed);
            busy[worker].store(false, Relaxed);
        });
        assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
    }

    #[test]
    fn each_task_runs_once_from_outside_a_pool_and_from_all_of_its_threads() {
        let turn = |turn: usize| check(1 + turn % 7, turn % 300, turn.is_multiple_of(50));
        (0..1000).for_each(turn);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(5).build().unwrap();
        pool.install(|| (0..1000).into_par_iter().for_each(turn));
    }

    #[test]
    fn the_caller_waits_for_a_slow_helper() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
        let (both_started, done) = (std::sync::Barrier::new(2), AtomicUsize::new(0));
        pool.install(|| {
            run(2, 2, &|worker, _| {
                both_started.wait();
                std::thread::sleep(std::time::Duration::from_millis(5 * worker as u64));
                done.fetch_add(1, Relaxed);
            });
        });
        assert_eq!(done.into_inner(), 2);
    }
}
