//! Prepares pieces of work on several threads and finishes them in order on one.

use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result};
use rayon::ThreadPoolBuilder;

/// More would only wait for the one thread that writes.
const MAX_WORKERS: usize = 8;

/// Each worker holds at most three prepared pieces. The first error in order stops the work.
pub fn run<P: Sync, T: Send>(
    pieces: &[P],
    prepare: impl Fn(&P) -> Result<T> + Sync,
    mut finish: impl FnMut(&P, T) -> Result<()>,
) -> Result<()> {
    let workers = rayon::current_num_threads().min(MAX_WORKERS);
    let prepare = &prepare;
    thread::scope(|scope| {
        let start = |worker| {
            let (prepared, queue) = mpsc::sync_channel(2);
            // A pool of one keeps a piece's products on the core whose cache holds it.
            let pool = ThreadPoolBuilder::new().num_threads(1).build()?;
            let mut share = pieces.iter().skip(worker).step_by(workers);
            thread::Builder::new().spawn_scoped(scope, move || {
                // A send fails once the caller has met an error and hung up.
                pool.install(|| share.all(|piece| prepared.send(prepare(piece)).is_ok()))
            })?;
            Ok(queue)
        };
        let queues = (0..workers).map(start).collect::<Result<Vec<_>>>()?;
        pieces.iter().zip(queues.iter().cycle()).try_for_each(|(piece, queue)| {
            finish(piece, queue.recv().context("a worker stopped")??)
        })
    })
}
