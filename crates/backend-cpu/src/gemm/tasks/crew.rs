//! The pool threads that help one calling thread.
//!
//! Each helper has a seat, where the caller offers it a job. It stays there a moment afterwards, so
//! in a run of calls an offer costs one cache miss, not a wake-up. Each seat starts on its own share
//! of the tasks, so a repeated product finds its operands in the caches that read them last time.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, fence};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::{Team, even_part};

/// How long a thread spins for another: about what it costs to put it to sleep and wake it again.
const PATIENCE: Duration = Duration::from_micros(100);
/// After this a helper returns to its pool between jobs, in case other work waits there.
const SHIFT: Duration = Duration::from_millis(20);

/// What a seat holds in place of an offer. No job has these addresses.
const NOTHING: *mut () = std::ptr::null_mut();
const TAKEN: *mut () = std::ptr::without_provenance_mut(1);
/// Taken, and the caller sleeps until it is done.
const AWAITED: *mut () = std::ptr::without_provenance_mut(2);

/// Keeps a value off the cache lines of its neighbours.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
struct Seat {
    /// The address of a [`Job`], or one of the marks above.
    offer: Apart<AtomicPtr<()>>,
    /// The next task of this seat's share.
    next: Apart<AtomicUsize>,
    /// Whether a helper is here, or on its way.
    filled: AtomicBool,
}

/// The caller has the first seat.
pub struct Crew {
    caller: Thread,
    seats: Box<[Seat]>,
    /// How many seats the latest job has.
    wanted: Apart<AtomicUsize>,
}

struct Job<'a> {
    seats: &'a [Seat],
    tasks: usize,
    work: &'a (dyn Fn(usize, usize) + Sync),
}

thread_local! {
    /// Empty during a call, so that a call from within a task gets a crew of its own.
    static CREW: Cell<Option<Arc<Crew>>> = const { Cell::new(None) };
    /// When a call that was not worth a wake-up last found empty seats.
    static SHORTHANDED: Cell<Option<Instant>> = const { Cell::new(None) };
}

impl Crew {
    pub fn run(team: Team, tasks: usize, work: &(dyn Fn(usize, usize) + Sync)) {
        let kept = CREW.try_with(Cell::take).ok().flatten();
        let crew = kept.filter(|crew| crew.seats.len() >= team.workers).unwrap_or_else(|| {
            let seats =
                (0..team.workers.max(rayon::current_num_threads())).map(|_| Seat::default());
            Arc::new(Self {
                caller: thread::current(),
                seats: seats.collect(),
                wanted: Apart::default(),
            })
        });
        crew.lead(&Job { seats: &crew.seats[..team.workers], tasks, work }, team.wakes);
        let _ = CREW.try_with(|kept| kept.set(Some(crew)));
    }

    fn lead(self: &Arc<Self>, job: &Job, wakes: bool) {
        for (worker, seat) in job.seats.iter().enumerate() {
            seat.next.0.store(even_part(job.tasks, job.seats.len(), worker).start, Relaxed);
        }
        let offers = Offers(&job.seats[1..]);
        for seat in offers.0 {
            seat.offer.0.store(std::ptr::from_ref(job).cast_mut().cast(), Release);
        }
        // Either a helper that is leaving sees its offer, or this thread sees the empty seat.
        fence(SeqCst);
        if offers.0.iter().any(|seat| !seat.filled.load(Relaxed)) && (wakes || calls_are_frequent())
        {
            self.wanted.0.store(job.seats.len(), Relaxed);
            self.invite(0);
        }
        job.work_as(0);
    }

    /// Each helper that arrives fills two later seats, so that no thread wakes them all.
    fn invite(self: &Arc<Self>, inviter: usize) {
        let empty = (inviter + 1..self.wanted.0.load(Relaxed)).filter(|&worker| {
            let filled = &self.seats[worker].filled;
            !filled.load(Relaxed) && !filled.swap(true, Relaxed)
        });
        for worker in empty.take(2) {
            let crew = Arc::clone(self);
            rayon::spawn(move || crew.help(worker));
        }
    }

    fn help(self: &Arc<Self>, worker: usize) {
        let seat = &self.seats[worker];
        // In a busy pool the caller meets its own invitation later, and has no job to wait for.
        if thread::current().id() == self.caller.id() {
            return seat.filled.store(false, Relaxed);
        }
        self.invite(worker);
        let arrival = Instant::now();
        loop {
            while spin_until(|| self.take_offer(worker)) && arrival.elapsed() < SHIFT {}
            seat.filled.store(false, Relaxed);
            fence(SeqCst);
            if seat.offer.0.load(Relaxed) <= AWAITED || seat.filled.swap(true, Relaxed) {
                return;
            }
        }
    }

    /// Works on the job that is offered at a seat, if there is one.
    fn take_offer(&self, worker: usize) -> bool {
        let offer = &self.seats[worker].offer.0;
        let taken = offer.fetch_update(Acquire, Relaxed, |job| (job > AWAITED).then_some(TAKEN));
        let Ok(job) = taken else { return false };
        let _done = Done(self, offer);
        // SAFETY: the job outlives its `Offers`, whose drop waits until `_done` has been dropped.
        unsafe { &*job.cast::<Job>() }.work_as(worker);
        true
    }
}

impl Job<'_> {
    /// Runs the worker's own share of the tasks, and then what is left of the others'.
    fn work_as(&self, worker: usize) {
        let workers = self.seats.len();
        let at_once = (self.tasks / (32 * workers)).max(1);
        // Where each has one task, looking at every seat would take a helper longer than it gains.
        let reach = if worker > 0 && self.tasks == workers { 2 } else { workers };
        for owner in (worker..workers).chain(0..worker).take(reach) {
            let (next, end) =
                (&self.seats[owner].next.0, even_part(self.tasks, workers, owner).end);
            while next.load(Relaxed) < end {
                let first = next.fetch_add(at_once, Relaxed);
                (first..end.min(first + at_once)).for_each(|task| (self.work)(worker, task));
            }
        }
    }
}

/// Withdraws the offers that no helper took, and waits for those that one did.
struct Offers<'a>(&'a [Seat]);

impl Drop for Offers<'_> {
    fn drop(&mut self) {
        for Seat { offer: Apart(offer), .. } in self.0 {
            let _ = offer.fetch_update(Relaxed, Relaxed, |job| (job > AWAITED).then_some(NOTHING));
            let done = || offer.load(Acquire) == NOTHING;
            if !spin_until(done) {
                let _ = offer.compare_exchange(TAKEN, AWAITED, Relaxed, Relaxed);
                while !done() {
                    thread::park();
                }
            }
        }
    }
}

/// Tells the caller that a helper has left its job.
struct Done<'a>(&'a Crew, &'a AtomicPtr<()>);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        if self.1.swap(NOTHING, AcqRel) == AWAITED {
            self.0.caller.unpark();
        }
    }
}

/// Whether helpers would be used again before they lose patience.
fn calls_are_frequent() -> bool {
    let now = Instant::now();
    SHORTHANDED.replace(Some(now)).is_some_and(|last| now - last < PATIENCE)
}

/// False if patience runs out first.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    const TRIES_PER_CLOCK_READ: usize = 32;
    let mut start = None;
    loop {
        for _ in 0..TRIES_PER_CLOCK_READ {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > PATIENCE => return false,
            // The other thread may be waiting for this very core.
            waited if waited > PATIENCE / 10 => thread::yield_now(),
            _ => {}
        }
    }
}
