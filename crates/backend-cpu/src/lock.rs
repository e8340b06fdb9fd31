//! Takes the locks that the threads of one call share.

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

/// About as long as it takes to put a thread to sleep and wake it again.
const TRIES: usize = 128;
const PAUSES_PER_TRY: usize = 16;

/// For a lock that is held only briefly. Once one thread sleeps on a `Mutex`, all that follow sleep
/// at once, which costs a small product more than its work.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    for _ in 0..TRIES {
        match mutex.try_lock() {
            Ok(guard) => return guard,
            Err(TryLockError::Poisoned(_)) => break,
            Err(TryLockError::WouldBlock) => {
                (0..PAUSES_PER_TRY).for_each(|_| std::hint::spin_loop())
            }
        }
    }
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
