//! Shares independent tasks between the calling thread and its rayon pool.
//!
//! The caller works too, and never waits for a thread that has not started. So a pool that is asleep
//! or busy makes a call no slower than it is on one thread.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

/// A thread is worth waking for this many cycles of work.
const CYCLES_PER_WORKER: usize = 32_000;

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
        Team { workers, tasks, work, next: AtomicUsize::new(0) }.run();
    }
}

struct Team<'a> {
    workers: usize,
    tasks: usize,
    work: &'a (dyn Fn(usize, usize) + Sync),
    next: AtomicUsize,
}

/// Lets the pool's threads reach a team that lives on another thread's stack, while it does.
type Door = Arc<RwLock<Option<&'static Team<'static>>>>;

impl Team<'_> {
    fn run(&self) {
        if rayon::current_thread_index().is_some() {
            return self.fork(0..self.workers);
        }
        // A scope would hold a thread outside the pool until its last job had been picked up.
        // SAFETY: helpers use the team only under the door's read lock. `host` takes the team out
        // under the write lock before this function returns or unwinds.
        let team = unsafe { std::mem::transmute::<&Team<'_>, &'static Team<'static>>(self) };
        let host = Host(Arc::new(RwLock::new(Some(team))));
        self.invite_and_work(&host.0, 0);
    }

    fn fork(&self, workers: Range<usize>) {
        let middle = workers.start.midpoint(workers.end);
        if middle == workers.start {
            self.take_tasks(middle);
        } else {
            rayon::join(|| self.fork(workers.start..middle), || self.fork(middle..workers.end));
        }
    }

    /// Each worker wakes two more, so that no thread wakes them all.
    fn invite_and_work(&self, door: &Door, worker: usize) {
        for helper in 2 * worker + 1..self.workers.min(2 * worker + 3) {
            let door = Arc::clone(door);
            rayon::spawn(move || {
                if let Ok(Some(team)) = door.try_read().as_deref() {
                    team.invite_and_work(&door, helper);
                }
            });
        }
        self.take_tasks(worker);
    }

    fn take_tasks(&self, worker: usize) {
        let at_once = (self.tasks / (32 * self.workers)).max(1);
        loop {
            let first = self.next.fetch_add(at_once, Ordering::Relaxed);
            if first >= self.tasks {
                return;
            }
            (first..self.tasks.min(first + at_once)).for_each(|task| (self.work)(worker, task));
        }
    }
}

/// Shuts its door once the helpers inside have left.
struct Host(Door);

impl Drop for Host {
    fn drop(&mut self) {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            if let Ok(mut team) = self.0.try_write() {
                *team = None;
                return;
            }
            std::hint::spin_loop();
        }
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = None;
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
