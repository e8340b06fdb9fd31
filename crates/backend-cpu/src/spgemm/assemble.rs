//! Runs the tasks in parallel and joins their entries, in one pass.
//!
//! Workers take tasks in order. A task's place in the result is known once all tasks before it have
//! reported their sizes; until then its entries wait in the worker's cache, and the worker goes on to
//! the next. Only a running worker can hold the oldest task, so waiting for it cannot deadlock.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use sparsefuse_core::Result;

use super::arithmetic::Arithmetic;
use super::plan::MAX_TASK_ROWS;
use super::tasks::Task;
use super::team::share;
use super::worker::{Job, Spares, Staging, Worker};
use crate::buffer::CpuBuffer;
use crate::lock::lock;

/// Most waits are shorter than a wake-up, and workers that wake each other end up sharing a core. So
/// a worker yields for this long, and only then naps.
const PATIENCE: Duration = Duration::from_micros(300);
const NAP: Duration = Duration::from_micros(50);

/// Calls `each` with every task's tag and number of entries, and returns the sum of its answers.
pub(super) fn tally<M: Arithmetic, Tag, Total: Send + std::iter::Sum>(
    job: &Job<M>,
    tasks: impl Iterator<Item = (Task, Tag)> + Send,
    each: impl Fn(Tag, usize) -> Total + Sync,
) -> Result<Total> {
    let per_worker = share(job.plan.workers, tasks, |tasks| {
        let (mut worker, mut spares) = (Worker::new(job), Spares::default());
        let mut ends = CpuBuffer::unspecified(job.pool, MAX_TASK_ROWS.min(job.operands.a.rows()))?;
        let answers = tasks.map(|(task, tag)| {
            let mut staging = Staging::for_task(job, &task, &mut spares)?;
            worker.run(&task, &mut staging, &mut ends[..task.rows.len()])?;
            let answer = each(tag, staging.len);
            spares[usize::from(task.is_wide)].push(staging);
            Ok(answer)
        });
        answers.sum::<Result<Total>>()
    });
    per_worker.into_iter().sum()
}

/// Computes the product and returns its number of entries. If that is more than `columns` and
/// `values` hold, they are left incomplete.
pub(super) fn assemble<M: Arithmetic>(
    job: &Job<M>,
    mut ends: &mut [u64],
    columns: &mut [u32],
    values: &mut [M::Value],
) -> Result<usize> {
    let tasks = job.plan.tasks(job.filter.top_k.is_some(), job.wide).enumerate().map(
        move |(index, task)| {
            let own = ends.split_off_mut(..task.rows.len()).unwrap_or_default();
            (index, task, own)
        },
    );
    let state = State { rest: Place { start: 0, columns, values }, sized: vec![], placed: vec![] };
    let order = Order { state: Mutex::new(state), next: 0.into(), failed: false.into() };
    let outcomes = share(job.plan.workers, tasks, |tasks| {
        let alarm = Alarm(&order.failed);
        work(job, &order, tasks).map(|()| std::mem::forget(alarm))
    });
    outcomes.into_iter().collect::<Result<()>>()?;
    Ok(lock(&order.state).rest.start)
}

fn work<M: Arithmetic>(
    job: &Job<M>,
    order: &Order<M::Value>,
    tasks: &mut dyn Iterator<Item = (usize, Task, &mut [u64])>,
) -> Result<()> {
    let mut worker = Worker::new(job);
    let (mut staged, mut spares) = (VecDeque::new(), Spares::default());
    loop {
        let task = tasks.next();
        let finished = task.is_none();
        // The budget has room for one wide task, so that one leaves before the next task starts.
        let is_wide = task.as_ref().is_some_and(|(_, task, _)| task.is_wide);
        if let Some((index, task, ends)) = task {
            let mut staging = Staging::for_task(job, &task, &mut spares)?;
            worker.run(&task, &mut staging, ends)?;
            order.report(index, staging.len);
            staged.push_back((index, staging, ends));
        }
        while let Some(&(oldest, ..)) = staged.front() {
            let must_wait = finished || is_wide || staged.len() == job.plan.max_staged;
            let Some(place) = order.claim(oldest, must_wait) else {
                // A wait ends empty-handed only when another worker has an error to return.
                if must_wait { return Ok(()) } else { break }
            };
            let Some((_, staging, ends)) = staged.pop_front() else { break };
            ends.iter_mut().for_each(|end| *end += place.start as u64);
            place.columns.copy_from_slice(&staging.columns[..place.columns.len()]);
            M::round_all(&staging.sums, place.values);
            spares[usize::from(is_wide && staged.is_empty())].push(staging);
        }
        if finished {
            return Ok(());
        }
    }
}

/// A part of the result. The slices end early where the result overflows its buffers.
struct Place<'a, V> {
    start: usize,
    columns: &'a mut [u32],
    values: &'a mut [V],
}

impl<'a, V> Place<'a, V> {
    fn split_off(&mut self, len: usize) -> Place<'a, V> {
        let room = ..len.min(self.columns.len());
        let columns = self.columns.split_off_mut(room).unwrap_or_default();
        let values = self.values.split_off_mut(room).unwrap_or_default();
        self.start += len;
        Place { start: self.start - len, columns, values }
    }
}

/// Hands out the result's places in the order of the tasks.
struct Order<'a, V> {
    state: Mutex<State<'a, V>>,
    /// The oldest task that has no place. It changes under the lock, and is polled without it.
    next: AtomicUsize,
    failed: AtomicBool,
}

struct State<'a, V> {
    rest: Place<'a, V>,
    sized: Vec<(usize, usize)>,
    placed: Vec<(usize, Place<'a, V>)>,
}

impl<'a, V> Order<'a, V> {
    fn report(&self, task: usize, len: usize) {
        let state = &mut *lock(&self.state);
        state.sized.push((task, len));
        while let Some(len) = take(&mut state.sized, self.next.load(Relaxed)) {
            state.placed.push((self.next.fetch_add(1, Relaxed), state.rest.split_off(len)));
        }
    }

    fn claim(&self, task: usize, wait: bool) -> Option<Place<'a, V>> {
        let mut since = None;
        while self.next.load(Relaxed) <= task {
            if !wait || self.failed.load(Relaxed) {
                return None;
            }
            match since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
                true => std::thread::yield_now(),
                false => std::thread::sleep(NAP),
            }
        }
        take(&mut lock(&self.state).placed, task)
    }
}

/// Releases the waiting workers if its own leaves early.
struct Alarm<'a>(&'a AtomicBool);

impl Drop for Alarm<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn take<T>(by_task: &mut Vec<(usize, T)>, task: usize) -> Option<T> {
    let position = by_task.iter().position(|entry| entry.0 == task)?;
    Some(by_task.swap_remove(position).1)
}
