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
/// The sums of a window or a mask's part. Few enough that several workgroups share a core.
const ORDERED_SLOTS: usize = 1024;
const SHORT_MASK: usize = 128;
const SMALLEST_TABLE: usize = 128;
const MOST_TABLES: usize = 5;
/// Large enough that the costs of a workgroup's rows add up in a word.
const COST_UNIT: usize = 256;
/// What one product costs, in the multiply-adds of a dense kernel.
pub(super) const PRODUCT_WORK: usize = 64;

/// `Task` of `spgemm/task.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
pub(super) struct Task {
    pub(super) a_start: u32,
    pub(super) a_end: u32,
    pub(super) low: u32,
    pub(super) high: u32,
    pub(super) place: u32,
    pub(super) row: u32,
}

impl Task {
    pub(super) fn entries(&self) -> u32 {
        self.a_end - self.a_start
    }
}

/// `Summary` of `spgemm/bins.wgsl`, up to its list of giants.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(super) struct Summary {
    pub(super) tasks: [u32; BINS],
    pub(super) most_cost: [u32; BINS],
    listed: [u32; BINS],
    pub(super) windows: u32,
    pub(super) entries: [u32; 2],
    cost: [u32; 2],
    pub(super) giant_count: u32,
}

impl Summary {
    /// A bound on the cost of all the tasks.
    pub(super) fn total_cost(&self) -> u64 {
        (bytemuck::cast::<_, u64>(self.cost) + self.start(BINS) as u64) * COST_UNIT as u64
    }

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

impl Accumulator {
    fn new(shader: Shader, sizes: &[(&'static str, usize)], tasks_per_group: usize) -> Self {
        let constants = sizes.iter().map(|&(name, size)| (name, size as u32)).collect();
        Self { shader, constants, tasks_per_group }
    }
}

pub(super) struct Bins {
    masked: bool,
    /// The columns, or the entries of a mask, that a task of the narrow and of the wide bin has.
    windows: [usize; 2],
    tables: usize,
    most_threads: usize,
    hardware: bool,
    unrolls: bool,
}

/// A table with sums fills much of a core's memory, so it gets more threads to keep the core busy.
fn table_threads(slots: usize, counting: bool, most: usize) -> usize {
    (slots / if counting { 8 } else { 4 }).clamp(32, most)
}

impl Bins {
    pub(super) fn new(can: &Capabilities, dtype: DType, columns: usize, masked: bool) -> Self {
        let sum = sum_size(dtype);
        // Each thread has a scale and up to four words of its own.
        let fits = |slots: usize, slot_bytes: usize, threads: usize| {
            slots * slot_bytes + threads * (sum + 16) + 64 <= can.workgroup_bytes
        };
        let roomy = can.workgroup_threads >= 512 && can.workgroup_bytes >= 48 << 10;
        let most_threads = if roomy { 512 } else { 256 };
        // Each window searches the rows of B again, so a wide matrix gets wide ones.
        let widest = match (can.hardware, roomy) {
            (false, _) => 1 << 12,
            (true, false) => 1 << 14,
            (true, true) => 1 << 15,
        };
        let wide = (columns / 16).max(8192).min(widest);
        let windows = match masked {
            true => [SHORT_MASK, 512],
            false => [ORDERED_SLOTS, wide.next_power_of_two()],
        };
        let tables = (0..MOST_TABLES).map(|table| SMALLEST_TABLE << table);
        Self {
            masked,
            windows,
            tables: tables
                .take_while(|&slots| {
                    fits(slots, sum + 7, table_threads(slots, false, most_threads))
                })
                .count(),
            most_threads,
            hardware: can.hardware,
            unrolls: can.specialises,
        }
    }

    /// The most entries of A, and the most products, that one workgroup is given. Lavapipe ends a
    /// thread's loops in silence after 65,535 turns in all, and under a mask each product is a search.
    pub(super) fn task_limits(&self) -> [u32; 2] {
        if self.hardware {
            [1 << 15, 1 << 24]
        } else {
            [1 << 12, if self.masked { 1 << 15 } else { 1 << 19 }]
        }
    }

    /// The constants of the shaders that bin rows.
    pub(super) fn constants(&self) -> [Constant; 8] {
        [
            ("BINS", BINS),
            ("MERGE_WAYS", MERGE_WAYS),
            ("MERGE_PRODUCTS", MERGE_PRODUCTS),
            ("NARROW_WINDOW", self.windows[0]),
            ("WIDE_WINDOW", self.windows[1]),
            ("COST_UNIT", COST_UNIT),
            ("SMALLEST_TABLE", SMALLEST_TABLE),
            ("TABLES", self.tables),
        ]
        .map(|(name, value)| (name, value as u32))
    }

    /// The kernel of a bin from [`MERGE_BIN`] on.
    pub(super) fn accumulator(&self, bin: usize, counting: bool, sums: bool) -> Accumulator {
        let team = |shader, slots: usize, threads: usize, own: &[(&'static str, usize)]| {
            let unroll = match shader {
                _ if !self.unrolls => 1,
                Shader::Hash | Shader::Masked => 2,
                _ => 4,
            };
            let logs = [("LOG_SLOTS", slots.ilog2() as _), ("LOG_THREADS", threads.ilog2() as _)];
            let sizes = [("SLOTS", slots), ("THREADS", threads), ("UNROLL", unroll)];
            Accumulator::new(shader, &[&sizes[..], &logs, own].concat(), 1)
        };
        let [narrow, wide] = self.windows;
        let probes = [("CLIPS", 1), ("PROBES", 1)];
        match bin {
            MERGE_BIN => {
                let (threads, staged) = (64, if counting { 0 } else { 8 });
                let sizes = [("THREADS", threads), ("MERGE_WAYS", MERGE_WAYS), ("STAGED", staged)];
                Accumulator::new(Shader::Merge, &sizes, threads)
            }
            NARROW_BIN if self.masked => team(Shader::Masked, narrow, 64, &probes),
            WIDE_BIN if self.masked => team(Shader::Masked, wide, 256, &probes),
            NARROW_BIN => team(Shader::Window, narrow, if self.unrolls { 256 } else { 128 }, &[]),
            WIDE_BIN if sums => {
                let log_words = (wide / 32).ilog2() as usize;
                let own = [("CLIPS", 1), ("COLUMNS", wide), ("LOG_WORDS", log_words)];
                team(Shader::Ranked, ORDERED_SLOTS, 128, &own)
            }
            WIDE_BIN => team(Shader::Window, wide, 256, &[("CLIPS", 1)]),
            _ => {
                let slots = SMALLEST_TABLE << (bin - HASH_BIN);
                let may_overflow = counting && bin + 1 == HASH_BIN + self.tables;
                let threads = table_threads(slots, counting, self.most_threads);
                team(Shader::Hash, slots, threads, &[("MAY_OVERFLOW", may_overflow.into())])
            }
        }
    }
}
