//! Shares independent tasks between the calling thread and its rayon pool.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rayon::Scope;

/// A thread is worth waking for this many cycles of work.
const CYCLES_PER_WORKER: usize = 60_000;

/// About what it costs to put the caller to sleep and wake it again.
const PATIENCE: Duration = Duration::from_micros(200);

/// How many threads should share about `cycles` of work. A small amount never starts a pool.
#[inline]
pub fn workers_for(cycles: usize) -> usize {
    match cycles / CYCLES_PER_WORKER {
        0 | 1 => 1,
        wanted => wanted.min(rayon::current_num_threads()),
    }
}

/// Calls `work(worker, task)` once for each task. Calls with the same `worker` never overlap.
#[inline]
pub fn run(workers: usize, tasks: usize, work: &(dyn Fn(usize, usize) + Sync)) {
    let workers = workers.min(tasks);
    if workers <= 1 {
        (0..tasks).for_each(|task| work(0, task));
    } else {
        share(workers, tasks, work);
    }
}

fn share(workers: usize, tasks: usize, work: &(dyn Fn(usize, usize) + Sync)) {
    let team =
        Team { workers, tasks, work, next: AtomicUsize::new(0), finished: AtomicUsize::new(0) };
    // The caller works too, so the first task does not wait for a thread to wake.
    rayon::in_place_scope(|scope| {
        team.join(scope, 0);
        // The scope would put a thread outside the pool to sleep, even for the last microsecond.
        if rayon::current_thread_index().is_none() {
            let start = Instant::now();
            while team.finished.load(Ordering::Relaxed) < workers && start.elapsed() < PATIENCE {
                std::thread::yield_now();
            }
        }
    });
}

struct Team<'a> {
    workers: usize,
    tasks: usize,
    work: &'a (dyn Fn(usize, usize) + Sync),
    next: AtomicUsize,
    finished: AtomicUsize,
}

impl Team<'_> {
    /// Wakes two more workers, so that no thread wakes them all, and takes tasks until none is left.
    fn join<'scope>(&'scope self, scope: &Scope<'scope>, worker: usize) {
        for helper in 2 * worker + 1..self.workers.min(2 * worker + 3) {
            scope.spawn(move |scope| self.join(scope, helper));
        }
        let at_once = (self.tasks / (32 * self.workers)).max(1);
        loop {
            let first = self.next.fetch_add(at_once, Ordering::Relaxed);
            if first >= self.tasks {
                break;
            }
            (first..self.tasks.min(first + at_once)).for_each(|task| (self.work)(worker, task));
        }
        self.finished.fetch_add(1, Ordering::Relaxed);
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
