//! Shares a queue of items among the calling thread and some of its rayon pool.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use crate::gemm::tasks;
use crate::lock::lock;

/// Runs `work` on up to `workers` threads, each of which draws from `items` in order, and returns the
/// results. `work` returns only when it has drawn them all, or has failed.
pub(super) fn share<Item, Out: Send>(
    workers: usize,
    items: impl Iterator<Item = Item> + Send,
    work: impl Fn(&mut dyn Iterator<Item = Item>) -> Out + Sync,
) -> Vec<Out> {
    let workers = workers.min(items.size_hint().1.unwrap_or(usize::MAX));
    let (items, results) = (Mutex::new(items), Mutex::new(Vec::new()));
    let is_over = AtomicBool::new(false);
    tasks::run(workers, workers.max(1), &|_, _| {
        if !is_over.load(Relaxed) {
            let result = work(&mut std::iter::from_fn(|| lock(&items).next()));
            is_over.store(true, Relaxed);
            lock(&results).push(result);
        }
    });
    results.into_inner().unwrap_or_else(PoisonError::into_inner)
}
