//! `sparsefuse prune`. Layers pass through in blocks of rows that fit a core's cache.

mod energy;
mod layers;
mod pipeline;
mod plan;
mod report;

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use glob::Pattern;
use sparsefuse::formats::safetensors::{Checkpoint, CheckpointWriter, Reader, Writer};
use sparsefuse::{Backend, DType, Element, Layout, Sparse24Ext, with_element};

use self::energy::{Energy, sum_of_squares};
use self::layers::{Layer, Role};
use self::plan::Step;
use crate::console::{self, Destination};

const BLOCK_BYTES: usize = 512 << 10;

/// Whole groups of four along either axis, and whole panels on the CPU.
const BLOCK_ROWS_UNIT: usize = 16;

/// Larger blocks are not prepared ahead, so that only one is in memory.
const MAX_AHEAD_BYTES: usize = 8 * BLOCK_BYTES;

/// What is left to do for one block, on the writing thread.
type Job<'a> = Box<dyn FnOnce(&mut Writer) -> Result<Energy> + Send + 'a>;

/// Some rows of a step's source, or all of a tensor that is copied.
struct Block {
    step: usize,
    rows: Range<usize>,
    bytes: usize,
}

#[derive(clap::Args)]
pub struct Args {
    /// A safetensors file, or a model's folder; dense or packed
    #[arg(value_name = "IN")]
    input: PathBuf,

    /// Where to write the pruned weights: a file, or for a folder a new folder
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,

    /// Also prune the matrices whose names match, such as 'lm_head.*'; may be repeated
    #[arg(long, value_name = "GLOB")]
    include: Vec<Pattern>,

    /// Write the packed 2:4 layout instead of dense weights with zeros
    #[arg(long)]
    packed: bool,
}

impl Args {
    pub fn run(&self, device: &impl Backend, dtype: Option<DType>) -> Result<()> {
        // The input itself, and once they are known its shards, must not be replaced.
        Destination::new(&self.output, [&*self.input])?;
        let input = Checkpoint::open(&self.input)?;
        let destination = Destination::new(&self.output, input.shards().iter().map(Reader::path))?;
        let steps =
            plan::steps(self, &input, dtype).with_context(|| self.input.display().to_string())?;
        let shards = plan::shards(self, &input, &steps);
        let mut output = CheckpointWriter::create(destination.path, &input, shards)?;

        let blocks = self.blocks(&steps);
        let total = blocks.iter().map(|block| block.bytes as u64).sum();
        let counter = console::byte_counter(format!("pruning on {}", device.name()), Some(total));
        let mut energies = vec![Energy::default(); steps.len()];
        let prepare = |block: &Block| self.prepare(device, &input, &steps[block.step], block);
        pipeline::run(
            &blocks,
            |block| (block.bytes <= MAX_AHEAD_BYTES).then(|| prepare(block)).transpose(),
            |block, job| {
                let writer =
                    output.shard(steps[block.step].source.shard).context("no such shard")?;
                energies[block.step] += job.map_or_else(|| prepare(block), Ok)?(writer)?;
                counter.inc(block.bytes as u64);
                Ok(())
            },
        )?;
        let report = report::render(&steps, &energies, output.left_out(), destination.path);
        output.finish()?;
        drop(counter);
        destination.report(&report)
    }

    fn blocks(&self, steps: &[Step<'_>]) -> Vec<Block> {
        let mut blocks = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            let (spec, bytes) = (&step.source.spec, step.source.spec.bytes());
            let rows = spec.shape.first().copied().unwrap_or(1);
            // Rows of the input are columns of the output if just one of the two is packed.
            let turns = step.is_transposed() && self.packed != step.source.is_packed;
            if !matches!(step.role, Role::Prune(_)) || turns || bytes == 0 {
                blocks.push(Block { step: index, rows: 0..rows, bytes });
                continue;
            }
            let row_bytes = bytes / rows;
            let height = BLOCK_BYTES.div_ceil(row_bytes).next_multiple_of(BLOCK_ROWS_UNIT);
            blocks.extend((0..rows).step_by(height).map(|start| {
                let rows = start..rows.min(start + height);
                Block { step: index, bytes: rows.len() * row_bytes, rows }
            }));
        }
        blocks
    }

    fn prepare<'a>(
        &self,
        device: &'a impl Backend,
        input: &'a Checkpoint,
        step: &'a Step<'_>,
        block: &Block,
    ) -> Result<Job<'a>> {
        let Role::Prune(layer) = step.role else {
            return Ok(Box::new(move |writer| {
                writer.copy(&step.dense.name, &input.shards()[step.source.shard])?;
                Ok(Energy::default())
            }));
        };
        with_element!(layer.dtype, T => self.prune::<T, _>(device, input, step, layer, block))
    }

    fn prune<'a, T: Element, D: Backend>(
        &self,
        device: &'a D,
        input: &Checkpoint,
        step: &'a Step<'_>,
        Layer { features, .. }: Layer,
        block: &Block,
    ) -> Result<Job<'a>> {
        let name = &step.dense.name;
        let mut dense = input.load_rows::<T, D>(device, name, block.rows.clone())?;
        let len = dense.shape().count();
        let total = sum_of_squares(&device.read(dense.memory(), 0..len)?)?;
        let arrives_transposed = step.is_transposed() && !step.source.is_packed;
        let pruned =
            device.prune24(if arrives_transposed { dense.t() } else { dense.view() }).run()?;
        if self.packed {
            drop(dense);
            let rows = device.export24(&pruned)?;
            let kept = sum_of_squares(rows.values())?;
            return Ok(Box::new(move |writer| {
                writer.append_sparse24(name, features, &rows)?;
                Ok(Energy { kept, total })
            }));
        }
        if step.is_transposed() {
            let [n, k] = pruned.shape();
            let stored = Layout::packed([k, n])?;
            device.decompress24_into(&pruned, device.view_mut(dense.memory_mut(), stored)?.t())?;
        } else {
            device.decompress24_into(&pruned, &mut dense)?;
        }
        let kept = sum_of_squares(&device.read(dense.memory(), 0..len)?)?;
        Ok(Box::new(move |writer| {
            writer.append(name, &device.read(dense.memory(), 0..len)?)?;
            Ok(Energy { kept, total })
        }))
    }
}
