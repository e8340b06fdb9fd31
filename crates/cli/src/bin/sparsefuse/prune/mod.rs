//! `sparsefuse prune`. Layers pass through in blocks of rows that fit a core's cache.

mod energy;
mod layers;
mod plan;
mod relay;
mod report;

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use glob::Pattern;
use sparsefuse::formats::safetensors::{Checkpoint, CheckpointWriter, Reader, Writer};
use sparsefuse::{Backend, DType, Element, Layout, Sparse24Ext, Tensor, with_element};

use self::energy::{Energy, sum_of_squares};
use self::layers::{Layer, Role};
use self::plan::Step;
use crate::console::{self, Destination};

const BLOCK_BYTES: usize = 512 << 10;

/// Whole groups of four along either axis, and whole panels on the CPU.
const BLOCK_ROWS_UNIT: usize = 16;

/// Larger blocks are not prepared ahead, so that only one is in memory.
const MAX_AHEAD_BYTES: usize = 8 * BLOCK_BYTES;

/// What the blocks take turns with.
struct Output {
    checkpoint: CheckpointWriter,
    energies: Vec<Energy>,
}

impl Output {
    fn writer(&mut self, step: &Step<'_>) -> Result<&mut Writer> {
        self.checkpoint.shard(step.source.shard).context("no such shard")
    }
}

type Turn<'a, 'o> = relay::Turn<'a, 'o, Output>;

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
        let checkpoint = CheckpointWriter::create(destination.path, &input, shards)?;
        let mut output = Output { checkpoint, energies: vec![Energy::default(); steps.len()] };

        let blocks = self.blocks(&steps);
        let total = blocks.iter().map(|block| block.bytes as u64).sum();
        let counter = console::byte_counter(format!("pruning on {}", device.name()), Some(total));
        relay::run(&blocks, &mut output, |block, turn| {
            if block.bytes > MAX_AHEAD_BYTES {
                turn.wait()?;
            }
            let step = &steps[block.step];
            if let Role::Prune(layer) = step.role {
                let rows = block.rows.clone();
                let energy = with_element!(layer.dtype, T => {
                    let dense = input.load_rows::<T, _>(device, &step.dense.name, rows)?;
                    self.prune(dense, step, layer, turn)?
                });
                turn.wait()?.energies[block.step] += energy;
            } else {
                let source = &input.shards()[step.source.shard];
                turn.wait()?.writer(step)?.copy(&step.dense.name, source)?;
            }
            counter.inc(block.bytes as u64);
            Ok(())
        })?;
        let Output { checkpoint, energies } = output;
        let report = report::render(&steps, &energies, checkpoint.left_out(), destination.path);
        checkpoint.finish()?;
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

    /// Prunes a block of a layer, and writes it in its turn.
    fn prune<T: Element, D: Backend>(
        &self,
        mut dense: Tensor<T, D>,
        step: &Step<'_>,
        Layer { features, .. }: Layer,
        turn: &mut Turn<'_, '_>,
    ) -> Result<Energy> {
        let (device, name, len) = (dense.device().clone(), &step.dense.name, dense.shape().count());
        let total = sum_of_squares(&device.read(dense.memory(), 0..len)?)?;
        let arrives_transposed = step.is_transposed() && !step.source.is_packed;
        let pruned =
            device.prune24(if arrives_transposed { dense.t() } else { dense.view() }).run()?;
        if self.packed {
            // A small block's memory is kept, or another worker would take it, cached on this core.
            let _dense = (size_of::<T>() * len <= MAX_AHEAD_BYTES).then_some(dense);
            let rows = device.export24(&pruned)?;
            let kept = sum_of_squares(rows.values())?;
            turn.wait()?.writer(step)?.append_sparse24(name, features, &rows)?;
            return Ok(Energy { kept, total });
        }
        if step.is_transposed() {
            let [n, k] = pruned.shape();
            let stored = Layout::packed([k, n])?;
            device.decompress24_into(&pruned, device.view_mut(dense.memory_mut(), stored)?.t())?;
        } else {
            device.decompress24_into(&pruned, &mut dense)?;
        }
        let values = device.read(dense.memory(), 0..len)?;
        let kept = sum_of_squares(&values)?;
        turn.wait()?.writer(step)?.append(name, &values)?;
        Ok(Energy { kept, total })
    }
}
