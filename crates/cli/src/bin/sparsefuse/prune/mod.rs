//! `sparsefuse prune`. One tensor at a time is read, pruned on the device and written.

mod energy;
mod layers;
mod report;

use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use glob::Pattern;
use sparsefuse::formats::safetensors::{Metadata, Reader, TensorSpec, Writer};
use sparsefuse::{Backend, DType, Element, Sparse24Ext, with_element};

use self::energy::{Energy, sum_of_squares};
use self::layers::{Layer, Order, Role};
use self::report::Report;
use crate::console::{self, Destination};

/// The metadata key of the packed layers, as a JSON list, whose source was stored `[in, out]`.
const TRANSPOSED_KEY: &str = "sparsefuse.sparse24.transposed";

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

        let total = plan.iter().map(|(tensor, _)| tensor.bytes() as u64).sum();
        let counter = console::byte_counter(format!("pruning on {}", device.name()), Some(total));
        let mut report = Report::default();
        for (tensor, role) in plan {
            match role {
                Role::Prune(layer) => {
                    let energy = with_element!(layer.dtype, T => {
                        self.prune::<T>(device, &reader, &mut writer, tensor, layer.order)
                    });
                    report.pruned(tensor, layer.order, energy?);
                }
                Role::Spare(reason) => {
                    writer.copy(&tensor.name, &reader)?;
                    report.spared(tensor, reason);
                }
                Role::Other => writer.copy(&tensor.name, &reader)?,
            }
            counter.inc(tensor.bytes() as u64);
        }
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

    fn prune<T: Element>(
        &self,
        device: &impl Backend,
        reader: &Reader,
        writer: &mut Writer,
        tensor: &TensorSpec,
        order: Order,
    ) -> Result<Energy> {
        let values = reader.read_rounded::<T>(&tensor.name)?;
        let (len, total) = (values.len(), sum_of_squares(&values));
        let mut dense = device.upload(&values, &tensor.shape)?;
        drop(values);
        let is_transposed = order == Order::InOut;
        let pruned = device.prune24(if is_transposed { dense.t() } else { dense.view() }).run()?;
        let kept = if self.packed {
            let packed = device.export24(&pruned)?;
            writer.write_sparse24(&tensor.name, &packed)?;
            sum_of_squares(packed.values())
        } else {
            let out = dense.view_mut();
            device.decompress24_into(&pruned, if is_transposed { out.t() } else { out })?;
            let values = device.read(dense.memory(), 0..len)?;
            writer.write(&tensor.name, &values)?;
            sum_of_squares(&values)
        };
        Ok(Energy { kept, total })
    }
}
