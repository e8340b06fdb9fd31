//! The table that `prune` prints.

use std::path::Path;

use sparsefuse::formats::safetensors::TensorSpec;

use super::energy::Energy;
use super::layers::Order;

#[derive(Default)]
pub struct Report {
    /// Each matrix's name, shape and outcome.
    rows: Vec<[String; 3]>,
    layers: usize,
    energy: Energy,
}

impl Report {
    pub fn pruned(&mut self, tensor: &TensorSpec, order: Order, energy: Energy) {
        let note = if order == Order::InOut { ", stored [in, out]" } else { "" };
        self.push(tensor, format!("kept energy {:.2}%{note}", energy.percent()));
        self.layers += 1;
        self.energy.kept += energy.kept;
        self.energy.total += energy.total;
    }

    pub fn spared(&mut self, tensor: &TensorSpec, reason: &str) {
        self.push(tensor, format!("left alone: {reason}"));
    }

    fn push(&mut self, tensor: &TensorSpec, outcome: String) {
        self.rows.push([
            tensor.name.escape_debug().to_string(),
            format!("{:?}", tensor.shape),
            outcome,
        ]);
    }

    pub fn render(&self, output: &Path) -> String {
        let width = |column: usize| self.rows.iter().map(|row| row[column].len().min(100)).max();
        let (names, shapes) = (width(0).unwrap_or(0), width(1).unwrap_or(0));
        let line = |[name, shape, outcome]: &[String; 3]| {
            format!("{name:names$}  {shape:shapes$}  {outcome}\n")
        };
        let table: String = self.rows.iter().map(line).collect();
        let (output, layers, percent) = (output.display(), self.layers, self.energy.percent());
        let plural = if layers == 1 { "" } else { "s" };
        format!("{table}{output}: {layers} layer{plural} pruned, kept energy {percent:.2}%")
    }
}
