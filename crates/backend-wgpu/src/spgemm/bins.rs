//! The accumulators, sized to the device's workgroup memory. `spgemm/bins.wgsl` has the same list.

use sparsefuse_core::DType;
use sparsefuse_shaders::{Constant, Shader};

use crate::capabilities::{Capabilities, sum_size};

pub(super) const BINS: usize = 12;
pub(super) const ESC_BIN: usize = 1;
pub(super) const MERGE_BIN: usize = 2;
const NARROW_BIN: usize = 3;
const WIDE_BIN: usize = 4;
const HASH_BIN: usize = 5;

const MERGE_WAYS: usize = 8;
const MERGE_PRODUCTS: usize = 64;
const NARROW_WINDOW: usize = 1024;
const SMALLEST_TABLE: usize = 128;
const MOST_TABLES: usize = 5;

/// `Summary` of `spgemm/bins.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(super) struct Summary {
    pub(super) tasks: [u32; BINS],
    pub(super) most_cost: [u32; BINS],
    listed: [u32; BINS],
    pub(super) windows: u32,
    pub(super) entries: [u32; 2],
}

impl Summary {
    /// Where a bin's tasks start in the list. [`BINS`] gives the list's length.
    pub(super) fn start(&self, bin: usize) -> usize {
        self.tasks[..bin].iter().map(|&tasks| tasks as usize).sum()
    }
}

pub(super) struct Accumulator {
    pub(super) shader: Shader,
    pub(super) constants: Vec<Constant>,
    pub(super) tasks_per_group: usize,
}

pub(super) struct Bins {
    wide_window: usize,
    tables: usize,
    most_threads: usize,
    hardware: bool,
}

/// A table with sums fills much of a core's memory, so it gets more threads to keep the core busy.
fn table_threads(slots: usize, counting: bool, most: usize) -> usize {
    (slots / if counting { 8 } else { 4 }).clamp(32, most)
}

impl Bins {
    pub(super) fn new(can: &Capabilities, dtype: DType) -> Self {
        let sum = sum_size(dtype);
        // Each thread has a scale and up to four words of its own.
        let fits = |slots: usize, slot_bytes: usize, threads: usize| {
            slots * slot_bytes + threads * (sum + 16) + 64 <= can.workgroup_bytes
        };
        let roomy = can.workgroup_threads >= 512 && can.workgroup_bytes >= 48 << 10;
        let most_threads = if roomy { 512 } else { 256 };
        let window_fits = |slots: &usize| fits(*slots, sum, most_threads);
        let tables = (0..MOST_TABLES).map(|table| SMALLEST_TABLE << table);
        Self {
            wide_window: [4096, 2048].into_iter().find(window_fits).unwrap_or(NARROW_WINDOW),
            tables: tables
                .take_while(|&slots| {
                    fits(slots, sum + 7, table_threads(slots, false, most_threads))
                })
                .count(),
            most_threads,
            hardware: can.hardware,
        }
    }

    /// The most entries of A, and the most products, that one workgroup is given. Lavapipe ends a
    /// thread's loops in silence after 65,535 turns in all.
    pub(super) fn task_limits(&self) -> [u32; 2] {
        if self.hardware { [1 << 15, 1 << 24] } else { [1 << 12, 1 << 19] }
    }

    /// The constants of the shaders that bin rows.
    pub(super) fn constants(&self) -> [Constant; 7] {
        [
            ("BINS", BINS),
            ("MERGE_WAYS", MERGE_WAYS),
            ("MERGE_PRODUCTS", MERGE_PRODUCTS),
            ("NARROW_WINDOW", NARROW_WINDOW),
            ("WIDE_WINDOW", self.wide_window),
            ("SMALLEST_TABLE", SMALLEST_TABLE),
            ("TABLES", self.tables),
        ]
        .map(|(name, value)| (name, value as u32))
    }

    /// The kernel of a bin from [`MERGE_BIN`] on.
    pub(super) fn accumulator(&self, bin: usize, counting: bool) -> Accumulator {
        let team =
            |shader, slots: usize, threads: usize, unroll: u32, flag: (&'static str, bool)| {
                let constants = vec![
                    ("SLOTS", slots as u32),
                    ("THREADS", threads as u32),
                    ("LOG_THREADS", threads.ilog2()),
                    ("UNROLL", unroll),
                    (flag.0, flag.1.into()),
                ];
                Accumulator { shader, constants, tasks_per_group: 1 }
            };
        match bin {
            MERGE_BIN => {
                let threads = 64;
                let staged = if counting { 0 } else { 8 };
                let sizes = [("THREADS", threads), ("MERGE_WAYS", MERGE_WAYS), ("STAGED", staged)];
                let constants = sizes.map(|(name, size)| (name, size as u32)).to_vec();
                Accumulator { shader: Shader::Merge, constants, tasks_per_group: threads }
            }
            NARROW_BIN => team(Shader::Window, NARROW_WINDOW, 128, 4, ("CLIPS", false)),
            WIDE_BIN => team(
                Shader::Window,
                self.wide_window,
                if counting { 256 } else { self.most_threads },
                4,
                ("CLIPS", true),
            ),
            _ => {
                let slots = SMALLEST_TABLE << (bin - HASH_BIN);
                let may_overflow = counting && bin + 1 == HASH_BIN + self.tables;
                team(
                    Shader::Hash,
                    slots,
                    table_threads(slots, counting, self.most_threads),
                    2,
                    ("MAY_OVERFLOW", may_overflow),
                )
            }
        }
    }
}
