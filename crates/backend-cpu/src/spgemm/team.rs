//! Shares a queue of items among the calling thread and some of its rayon pool.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Runs `work` on `workers` threads, each of which draws from `items` in order, and returns the results.
///
/// The caller is one of them, since waking a thread in its place takes as long as a small product.
pub(super) fn share<Item, Out: Send>(
    workers: usize,
    items: impl Iterator<Item = Item> + Send,
    work: impl Fn(&mut dyn Iterator<Item = Item>) -> Out + Sync,
) -> Vec<Out> {
    let (items, results) = (Mutex::new(items), Mutex::new(Vec::new()));
    run_on(workers, &|| {
        let result = work(&mut std::iter::from_fn(|| lock(&items).next()));
        lock(&results).push(result);
    });
    results.into_inner().unwrap_or_else(PoisonError::into_inner)
}

fn run_on(workers: usize, work: &(dyn Fn() + Sync)) {
    if workers <= 1 {
        return work();
    }
    rayon::in_place_scope(|scope| {
        (1..workers).for_each(|_| scope.spawn(|_| work()));
        work();
    });
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
