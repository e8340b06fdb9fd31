//! Works on pieces on several threads, which take turns, in the pieces' order, with a shared output.
//!
//! A piece stays on one thread from its reading to its writing, and so in that core's cache.

use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::{Context, Result};
use rayon::ThreadPoolBuilder;

/// More would only wait for their turns.
const MAX_WORKERS: usize = 8;

/// One piece's claim on the output.
pub struct Turn<'a, 'o, O> {
    arrivals: &'a Receiver<&'o mut O>,
    held: Option<&'o mut O>,
}

impl<'o, O> Turn<'_, 'o, O> {
    /// The output, once every earlier piece is done.
    pub fn wait(&mut self) -> Result<&mut O> {
        self.held = self.take();
        self.held.as_deref_mut().context("an earlier piece failed")
    }

    fn take(&mut self) -> Option<&'o mut O> {
        self.held.take().or_else(|| self.arrivals.recv().ok())
    }
}

/// The first error in the pieces' order stops the work.
pub fn run<P: Sync, O: Send>(
    pieces: &[P],
    output: &mut O,
    work: impl Fn(&P, &mut Turn<'_, '_, O>) -> Result<()> + Sync,
) -> Result<()> {
    let workers = rayon::current_num_threads().min(MAX_WORKERS);
    let (mut senders, receivers): (Vec<_>, Vec<_>) = (0..workers).map(|_| mpsc::channel()).unzip();
    _ = senders[0].send(output);
    senders.rotate_left(1);
    let work = &work;
    thread::scope(|scope| {
        let start = |(worker, (arrivals, next)): (usize, (Receiver<_>, mpsc::Sender<_>))| {
            // A worker that stops hangs up, which stops the next one in the ring.
            let share = move || {
                for piece in pieces.iter().skip(worker).step_by(workers) {
                    let mut turn = Turn { arrivals: &arrivals, held: None };
                    let outcome = work(piece, &mut turn);
                    let Some(output) = turn.take() else { break };
                    outcome?;
                    _ = next.send(output);
                }
                Ok(())
            };
            // A pool of one keeps a piece's products on its core.
            let pool = ThreadPoolBuilder::new().num_threads(1).build()?;
            Ok(thread::Builder::new().spawn_scoped(scope, move || pool.install(share))?)
        };
        let ring = receivers.into_iter().zip(senders).enumerate();
        let threads = ring.map(start).collect::<Result<Vec<_>>>()?;
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().ok().context("a worker panicked")?)
    })
}

#[cfg(test)]
mod tests {
    use anyhow::ensure;

    use super::*;

    #[test]
    fn turns_come_in_order_and_the_first_error_ends_them() {
        let pieces: Vec<_> = (0..100).collect();
        for first_bad in [0, 1, 50, 99, 100] {
            let mut done = Vec::new();
            let outcome = run(&pieces, &mut done, |&piece, turn| {
                ensure!(piece < first_bad, "{piece}");
                turn.wait().map(|done| done.push(piece))
            });
            let expected = (first_bad < 100).then(|| first_bad.to_string());
            assert_eq!(outcome.err().map(|error| error.to_string()), expected);
            assert_eq!(done, pieces[..first_bad]);
        }
    }
}
