//! `sparsefuse prune`. One tensor is read and pruned while another thread writes the one before.

mod energy;
mod layers;
mod report;

use std::cmp::Reverse;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, ensure};
use glob::Pattern;
use sparsefuse::formats::safetensors::{Metadata, Reader, TensorSpec, Writer};
use sparsefuse::{Backend, DType, Element, Shape, Sparse24Ext, Tensor, with_element};

use self::energy::{Energy, sum_of_squares};
use self::layers::{Layer, Order, Role};
use self::report::Report;
use crate::console::{self, Destination};

/// The metadata key of the packed layers, as a JSON list, whose source was stored `[in, out]`.
const TRANSPOSED_KEY: &str = "sparsefuse.sparse24.transposed";

/// Elements that go from the file to the device at a time.
const CHUNK: usize = 1 << 19;

/// What is left to do for one tensor, on the writing thread.
type Job<'a> = Box<dyn FnOnce(&mut Writer, &mut Report) -> Result<()> + Send + 'a>;

#[derive(clap::Args)]
pub struct Args {
    /// The dense weights
    #[arg(value_name = "IN.safetensors")]
    input: PathBuf,

    /// Where to write the pruned weights
    #[arg(short, long, value_name = "OUT.safetensors")]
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
        let destination = Destination::new(&self.output, [&*self.input])?;
        let reader = Reader::open(&self.input)?;
        let mut plan = self.plan(&reader).with_context(|| self.input.display().to_string())?;
        for (_, role) in &mut plan {
            if let Role::Prune(layer) = role {
                layer.dtype = dtype.unwrap_or(layer.dtype);
            }
        }
        let outputs = |(tensor, role): &(&TensorSpec, Role)| self.outputs(tensor, role);
        // The writer's own order, so that dense output goes out front to back.
        plan.sort_by_cached_key(|step| Reverse(outputs(step)[0].stored_type.bitsize()));
        let specs = plan.iter().flat_map(outputs).collect();
        let mut writer = Writer::create(destination.path, specs, self.metadata(&reader, &plan))?;

        let sizes = plan.iter().map(|(tensor, _)| tensor.bytes() as u64);
        let total = sizes.clone().sum();
        let counter = console::byte_counter(format!("pruning on {}", device.name()), Some(total));
        let mut report = Report::default();
        thread::scope(|scope| {
            let (jobs, queue) = mpsc::sync_channel::<Job<'_>>(0);
            let (writer, report, counter) = (&mut writer, &mut report, &counter);
            let writing = thread::Builder::new().spawn_scoped(scope, move || {
                sizes
                    .zip(queue)
                    .try_for_each(|(bytes, job)| job(writer, report).map(|()| counter.inc(bytes)))
            })?;
            for &(tensor, role) in &plan {
                // The writer hangs up only on an error, which joining it gives.
                if jobs.send(self.start(device, &reader, tensor, role)?).is_err() {
                    break;
                }
            }
            writing.join().unwrap_or_else(|panic| resume_unwind(panic))
        })?;
        writer.finish()?;
        drop(counter);
        destination.report(&report.render(destination.path))
    }

    fn plan<'r>(&self, reader: &'r Reader) -> Result<Vec<(&'r TensorSpec, Role)>> {
        ensure!(reader.sparse24_layers().is_empty(), "found packed weights, expected dense ones");
        let roles = layers::roles(reader.tensors(), &self.include)?;
        Ok(reader.tensors().iter().zip(roles).collect())
    }

    /// The tensors that stand for `tensor` in the output.
    fn outputs(&self, tensor: &TensorSpec, role: &Role) -> Vec<TensorSpec> {
        match *role {
            Role::Prune(Layer { dtype, features, .. }) if self.packed => {
                TensorSpec::sparse24(&tensor.name, dtype, features).into()
            }
            Role::Prune(layer) => vec![TensorSpec::new(&tensor.name, layer.dtype, &tensor.shape)],
            _ => vec![tensor.clone()],
        }
    }

    fn metadata(&self, reader: &Reader, plan: &[(&TensorSpec, Role)]) -> Metadata {
        let is_transposed =
            |role: &Role| matches!(role, Role::Prune(layer) if layer.order == Order::InOut);
        let transposed = plan.iter().filter(|(_, role)| self.packed && is_transposed(role));
        let names: Vec<_> = transposed.map(|(tensor, _)| tensor.name.as_str()).collect();
        let mut metadata = reader.metadata().clone();
        if !names.is_empty() {
            metadata.insert(TRANSPOSED_KEY.into(), serde_json::json!(names).to_string());
        }
        metadata
    }

    fn start<'a>(
        &self,
        device: &'a impl Backend,
        reader: &'a Reader,
        tensor: &'a TensorSpec,
        role: Role,
    ) -> Result<Job<'a>> {
        match role {
            Role::Prune(Layer { dtype, order, .. }) => {
                with_element!(dtype, T => self.prune::<T, _>(device, reader, tensor, order))
            }
            Role::Spare(_) | Role::Other => Ok(Box::new(move |writer, report| {
                if let Role::Spare(reason) = role {
                    report.spared(tensor, reason);
                }
                Ok(writer.copy(&tensor.name, reader)?)
            })),
        }
    }

    fn prune<'a, T: Element, D: Backend>(
        &self,
        device: &'a D,
        reader: &Reader,
        tensor: &'a TensorSpec,
        order: Order,
    ) -> Result<Job<'a>> {
        let (mut dense, total) = upload::<T, D>(device, reader, tensor)?;
        let is_transposed = order == Order::InOut;
        let pruned = device.prune24(if is_transposed { dense.t() } else { dense.view() }).run()?;
        if self.packed {
            return Ok(Box::new(move |writer, report| {
                let packed = device.export24(&pruned)?;
                report.pruned(
                    tensor,
                    order,
                    Energy { kept: sum_of_squares(packed.values()), total },
                );
                Ok(writer.write_sparse24(&tensor.name, &packed)?)
            }));
        }
        let out = dense.view_mut();
        device.decompress24_into(&pruned, if is_transposed { out.t() } else { out })?;
        Ok(Box::new(move |writer, report| {
            let values = device.read(dense.memory(), 0..dense.shape().count())?;
            report.pruned(tensor, order, Energy { kept: sum_of_squares(&values), total });
            Ok(writer.write(&tensor.name, &values)?)
        }))
    }
}

/// Moves a tensor to the device through a small buffer, and sums its squares on the way.
fn upload<T: Element, D: Backend>(
    device: &D,
    reader: &Reader,
    tensor: &TensorSpec,
) -> Result<(Tensor<T, D>, f64)> {
    let len = Shape::new(&tensor.shape)?.count();
    let mut dense = Tensor::from_buffer(device, device.allocate(len)?, &tensor.shape)?;
    let (mut buffer, mut energy) = (vec![T::default(); len.min(CHUNK)], 0.0);
    for start in (0..len).step_by(CHUNK) {
        let chunk = &mut buffer[..CHUNK.min(len - start)];
        reader.read_rounded_into(&tensor.name, start, chunk)?;
        energy += sum_of_squares(chunk);
        device.write(dense.memory_mut(), start, chunk)?;
    }
    Ok((dense, energy))
}
