//! The table that `prune` prints.

use std::path::Path;

use super::energy::Energy;
use super::layers::Role;
use super::plan::Step;

/// A line for each matrix, one for the files that were `left_out`, and a summary.
pub fn render(
    steps: &[Step<'_>],
    energies: &[Energy],
    left_out: &[String],
    output: &Path,
) -> String {
    let (mut rows, mut layers, mut sum) = (Vec::new(), 0, Energy::default());
    for (step, &energy) in steps.iter().zip(energies) {
        let outcome = match step.role {
            Role::Prune(_) => {
                layers += 1;
                sum += energy;
                let note = if step.is_transposed() { ", stored [in, out]" } else { "" };
                format!("kept energy {:.2}%{note}", energy.percent())
            }
            Role::Spare(reason) => format!("left alone: {reason}"),
            Role::Other => continue,
        };
        let name = step.dense.name.escape_debug().to_string();
        rows.push([name, format!("{:?}", step.dense.shape), outcome]);
    }
    let width = |column: usize| rows.iter().map(|row| row[column].len().min(100)).max();
    let (names, shapes) = (width(0).unwrap_or(0), width(1).unwrap_or(0));
    let line = |[name, shape, outcome]: &[String; 3]| {
        format!("{name:names$}  {shape:shapes$}  {outcome}\n")
    };
    let mut table: String = rows.iter().map(line).collect();
    if !left_out.is_empty() {
        table += &format!("not copied: {}\n", left_out.join(", ").escape_debug());
    }
    let (output, percent) = (output.display(), sum.percent());
    let plural = if layers == 1 { "" } else { "s" };
    format!("{table}{output}: {layers} layer{plural} pruned, kept energy {percent:.2}%")
}
