//! Opens devices, names the tests and runs them.

use std::process::{Command, ExitCode};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::time::Duration;

use libtest_mimic::{Arguments, Completion, Trial};
use sparsefuse_core::ops::{Sparse24Ops, SpgemmOps};
use sparsefuse_core::{Backend, DType, Device, Error, Result};

use crate::matmul::Sequence;
use crate::properties::Property;
use crate::report::Report;
use crate::{backward, csr, limits, matmul, memory, prune, spgemm};

const REQUIRE: &str = "SPARSEFUSE_REQUIRE";
const BACKENDS: [&str; 7] =
    ["cpu", "cuda", "wgpu", "wgpu-plain", "wgpu-cramped", "wgpu-specialised", "any"];
const SLOW: Duration = Duration::from_secs(20);

/// When a test runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cost {
    Light,
    /// Only with `--ignored`.
    Heavy,
    /// Only with `--ignored`, and one at a time: it takes gigabytes.
    Huge,
}

/// The tests of every backend that is built in.
pub struct Suite {
    arguments: Arguments,
    /// The backends that must run and have not been opened.
    required: Vec<String>,
    trials: Vec<Trial>,
    /// Devices that failed to open. They fail the run whatever the filter.
    errors: Vec<String>,
}

impl Suite {
    /// Reads libtest's arguments and `SPARSEFUSE_REQUIRE`.
    pub fn from_args() -> Self {
        let names = std::env::var(REQUIRE).unwrap_or_default();
        let required = names.split(',').map(str::trim).filter(|name| !name.is_empty());
        let required = required.map(String::from).collect();
        Self { arguments: Arguments::from_args(), required, trials: Vec::new(), errors: Vec::new() }
    }

    /// Opens a backend's device, unless the filter starts with another backend's name.
    ///
    /// A missing device becomes a skipped test, or fails the run if it is required.
    pub fn open<D: Device>(
        &mut self,
        name: &'static str,
        open: impl FnOnce() -> Result<D>,
    ) -> Option<Tests<'_, D>> {
        let required = self.required.extract_if(.., |required| required == name).count() > 0;
        let chosen = self.arguments.filter.as_ref().and_then(|filter| filter.split_once("::"));
        if chosen.is_some_and(|(chosen, _)| chosen != name && BACKENDS.contains(&chosen)) {
            return None;
        }
        match open() {
            Ok(device) => {
                if !self.arguments.list {
                    eprintln!("{name}: {}", device.name());
                }
                let group = Group::new(name, required, &mut self.trials);
                Some(Tests { group, device, reopen: None, forces_at_once: false })
            }
            Err(error @ Error::NoDevice(_)) if !required => {
                let skip = move || Ok(Completion::ignored_with(error));
                self.trials.push(Trial::ignorable_test(format!("{name}::device"), skip));
                None
            }
            Err(error) => {
                self.errors.push(format!("{name}: {error}"));
                None
            }
        }
    }

    /// Adds a test that the backend gives an error, and does not panic, when the environment
    /// variable `hiding` is set to `value` and so hides its devices. It runs this program again.
    pub fn add_hidden_device(
        &mut self,
        backend: &'static str,
        hiding: &'static str,
        value: &'static str,
    ) {
        let body = move |report: &mut Report| {
            for (required, code, words) in [("", 0, "1 ignored"), (backend, 1, "no device")] {
                let output = std::env::current_exe().and_then(|program| {
                    let variables = [(hiding, value), (REQUIRE, required)];
                    Command::new(program)
                        .args(["--exact", &format!("{backend}::device")])
                        .envs(variables)
                        .output()
                });
                let as_wanted = output.as_ref().is_ok_and(|output| {
                    let text = [&output.stdout[..], &output.stderr].concat();
                    output.status.code() == Some(code)
                        && String::from_utf8_lossy(&text).contains(words)
                });
                report.expect(
                    as_wanted,
                    format_args!("{output:?} has code {code} and says {words:?}"),
                );
            }
            Ok(None)
        };
        let mut group = Group::new(backend, false, &mut self.trials);
        group.add("hidden_device", Cost::Light, Box::new(body));
    }

    /// Runs the tests that the arguments select.
    pub fn run(mut self) -> ExitCode {
        let not_built = |name| format!("{REQUIRE} names {name}, which is not built in");
        self.errors.extend(self.required.into_iter().map(not_built));
        let conclusion = libtest_mimic::run(&self.arguments, self.trials);
        self.errors.iter().for_each(|error| eprintln!("FAILED {error}"));
        if self.errors.is_empty() { conclusion.exit_code() } else { ExitCode::FAILURE }
    }
}

/// Adds the tests of one device.
pub struct Tests<'a, D> {
    group: Group<'a>,
    device: D,
    reopen: Option<fn() -> Result<D>>,
    forces_at_once: bool,
}

impl<D: Device> Tests<'_, D> {
    /// Gives each forced kernel a device of its own, so that they do not all wait on one queue.
    pub fn force_kernels_on(&mut self, reopen: fn() -> Result<D>) -> &mut Self {
        self.reopen = Some(reopen);
        self
    }

    /// Forces each kernel in all types and forms at once, for a device whose time goes to compiling.
    pub fn force_at_once(&mut self) -> &mut Self {
        self.forces_at_once = true;
        self
    }

    /// For a slow device: later tests need `--ignored` unless their names hold one of `parts`.
    pub fn by_default_only(&mut self, parts: &'static [&'static str]) -> &mut Self {
        self.group.defaults = Some(parts);
        self
    }

    /// The device.
    pub fn device(&self) -> &D {
        &self.device
    }

    /// Adds every test that a backend must pass.
    pub fn all(&mut self) -> &mut Self
    where
        D: Backend,
    {
        self.memory().matmul().backward().spgemm().csr()
    }

    /// Adds the tests of buffers, tensors and views.
    pub fn memory(&mut self) -> &mut Self {
        self.add("memory::copies", memory::copies);
        self.add("memory::large_copies", memory::large_copies);
        self.add("memory::errors", memory::errors)
    }

    /// Adds the tests of dense, prepacked and 2:4 products, of each kernel, and of pruning.
    pub fn matmul(&mut self) -> &mut Self
    where
        D: Sparse24Ops,
    {
        self.matmul_forcing(&self.device.gemm_kernels())
    }

    /// As [`matmul`](Self::matmul), but forces only `kernels`.
    pub fn matmul_forcing(&mut self, kernels: &[&'static str]) -> &mut Self
    where
        D: Sparse24Ops,
    {
        // These take longest, so they start first.
        for (family, cost, sequence) in
            [("kernel", Cost::Light, Sequence::full()), ("brief", Cost::Heavy, Sequence::brief())]
        {
            let sequence = Arc::new(sequence);
            for kernel in kernels.iter().copied() {
                let (shared, reopen, at_once, sequence) =
                    (self.device.clone(), self.reopen, self.forces_at_once, sequence.clone());
                let body = move |report: &mut Report| {
                    let device = reopen.map_or(Ok(shared), |reopen| reopen())?;
                    sequence.force(kernel, &matmul::subjects(&device), at_once, report);
                    Ok(None)
                };
                self.group.add(&format!("{family}::{kernel}"), cost, Box::new(body));
            }
        }
        self.add("memory::dropped_operands", memory::dropped_operands);
        let subjects = matmul::subjects(&self.device);
        matmul::register(&mut self.group, &subjects);
        prune::register(&mut self.group, &subjects);
        self
    }

    /// Adds the tests of the product's backward pass.
    pub fn backward(&mut self) -> &mut Self
    where
        D: Backend,
    {
        backward::register(&mut self.group, &self.device);
        self.add("backward::reuse", backward::reuse).add("backward::errors", backward::errors)
    }

    /// Adds the tests of SpGEMM.
    pub fn spgemm(&mut self) -> &mut Self
    where
        D: SpgemmOps,
    {
        spgemm::register(&mut self.group, &spgemm::subjects(&self.device));
        self
    }

    /// Adds the tests of CSR times dense, and of the entry-wise CSR calls.
    pub fn csr(&mut self) -> &mut Self
    where
        D: Backend,
    {
        csr::register(&mut self.group, &csr::subjects(&self.device));
        self
    }

    /// Adds the tests in which threads mix the random calls of all the families added so far.
    ///
    /// `in_use` gives the bytes that the device has lent out, unless they are the process's own.
    pub fn threads(&mut self, in_use: fn(&D) -> Result<usize>) -> &mut Self {
        let device = self.device.clone();
        self.group.add_threads(Box::new(move || in_use(&device)));
        self
    }

    /// Adds the tests that take tens of gigabytes, or all that there is.
    pub fn limits(&mut self) -> &mut Self
    where
        D: Backend,
    {
        self.add_ignored("limits::result_past_2_32", limits::result_past_2_32);
        self.add_ignored("limits::exhausted", limits::exhausted)
    }

    /// Adds a test of this backend's own.
    pub fn add(&mut self, name: &str, test: fn(&D, &mut Report) -> Result<()>) -> &mut Self {
        self.add_costing(name, Cost::Light, test)
    }

    /// Adds a test of this backend's own that runs only with `--ignored`, one at a time.
    pub fn add_ignored(
        &mut self,
        name: &str,
        test: fn(&D, &mut Report) -> Result<()>,
    ) -> &mut Self {
        self.add_costing(name, Cost::Huge, test)
    }

    fn add_costing(
        &mut self,
        name: &str,
        cost: Cost,
        test: fn(&D, &mut Report) -> Result<()>,
    ) -> &mut Self {
        let device = self.device.clone();
        let body = move |report: &mut Report| test(&device, report).map(|()| None);
        self.group.add(name, cost, Box::new(body));
        self
    }
}

/// A test. It may give a reason to be skipped.
type Body = Box<dyn FnOnce(&mut Report) -> Result<Option<String>> + Send>;

/// A device and an element type, behind the trait object `S`.
pub(crate) struct Typed<S: ?Sized> {
    pub dtype: DType,
    pub subject: Box<S>,
    /// The smallest call that needs the type.
    probe: fn(&S, DType) -> Result<()>,
    refusal: OnceLock<Option<String>>,
}

impl<S: ?Sized> Typed<S> {
    pub fn new(dtype: DType, subject: Box<S>, probe: fn(&S, DType) -> Result<()>) -> Arc<Self> {
        Arc::new(Self { dtype, subject, probe, refusal: OnceLock::new() })
    }

    /// Why the device lacks this type, as some wgpu adapters lack f64.
    pub fn refusal(&self) -> Option<String> {
        let probe = || match (self.probe)(&self.subject, self.dtype) {
            Err(Error::Unsupported(reason)) => Some(reason),
            _ => None,
        };
        self.refusal.get_or_init(probe).clone()
    }
}

/// The tests of one backend, with the device's type erased.
pub(crate) struct Group<'a> {
    backend: &'static str,
    required: bool,
    /// If set, a test runs by default only if its name holds one of these.
    defaults: Option<&'static [&'static str]>,
    trials: &'a mut Vec<Trial>,
    pub properties: Vec<Property>,
}

impl<'a> Group<'a> {
    fn new(backend: &'static str, required: bool, trials: &'a mut Vec<Trial>) -> Self {
        Self { backend, required, defaults: None, trials, properties: Vec::new() }
    }

    /// Adds `name::<dtype>`, which is skipped on a device that lacks the type and is not required.
    pub fn add_typed<S: ?Sized + Send + Sync + 'static>(
        &mut self,
        name: &str,
        cost: Cost,
        typed: &Arc<Typed<S>>,
        test: impl FnOnce(&Typed<S>, &mut Report) + Send + 'static,
    ) {
        let (name, typed, required) =
            (format!("{name}::{}", typed.dtype), typed.clone(), self.required);
        let body = move |report: &mut Report| {
            let refusal = typed.refusal().filter(|_| !required);
            if refusal.is_none() {
                test(&typed, report);
            }
            Ok(refusal)
        };
        self.add(&name, cost, Box::new(body));
    }

    pub fn add(&mut self, name: &str, cost: Cost, body: Body) {
        static GIGABYTES: Mutex<()> = Mutex::new(());
        let mut report = Report::new(format!("{}::{name}", self.backend));
        let trial = Trial::ignorable_test(report.name().to_owned(), move || {
            let _alone = (cost == Cost::Huge)
                .then(|| GIGABYTES.lock().unwrap_or_else(PoisonError::into_inner));
            let _running = announce_if_slow(report.name().to_owned());
            fastrand::seed(0);
            Ok(match body(&mut report)? {
                Some(reason) => Completion::ignored_with(reason),
                None => report.verdict().map(|()| Completion::Completed)?,
            })
        });
        let listed = self.defaults.is_none_or(|parts| parts.iter().any(|part| name.contains(part)));
        self.trials.push(trial.with_ignored_flag(cost != Cost::Light || !listed));
    }
}

/// Names a test that may hang, unless the returned value is dropped soon.
fn announce_if_slow(name: String) -> mpsc::Sender<()> {
    let (running, finished) = mpsc::channel();
    std::thread::spawn(move || {
        if finished.recv_timeout(SLOW) == Err(mpsc::RecvTimeoutError::Timeout) {
            eprintln!("{name} has been running for {} s", SLOW.as_secs());
        }
    });
    running
}
