//! Fits a two-layer network by gradient descent, prunes it to 2:4, and fits it again under that mask.
//!
//! The data, the weights and the gradients stay on the device. Only the loss reaches the host.
//!
//! `cargo run --release --example train [auto|cpu|cuda|wgpu] [STEPS]`

use std::time::Instant;

use fastrand::Rng;
use sparsefuse::Result;
use sparsefuse::prelude::*;

const INPUTS: usize = 32;
const HIDDEN: usize = 128;
const OUTPUTS: usize = 8;
const BATCH: usize = 128;
/// One more batch is held out, to measure the loss.
const BATCHES: usize = 64;
const LEARNING_RATE: f64 = 0.2;

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let dev = AnyDevice::open(arguments.next().as_deref().unwrap_or("auto").parse()?)?;
    let steps = arguments.next().map_or(Ok(3000), |steps| steps.parse())?;

    let start = Instant::now();
    let losses = experiment(&dev, steps)?;
    println!("2 × {steps} steps on {} in {:.2?}", dev.name(), start.elapsed());
    for (stage, loss) in ["untrained", "dense", "pruned to 2:4", "retrained"].iter().zip(losses) {
        println!("{stage:>14}: mean squared error {loss:.5}");
    }
    Ok(())
}

/// The loss at the start, after dense training, after pruning, and after training again.
fn experiment<D: Backend>(dev: &D, steps: usize) -> Result<[f32; 4]> {
    let mut rng = Rng::with_seed(1);
    let data = examples(dev, &mut rng)?;
    let (held_out, training) = (&data[0], &data[1..]);
    let mut network = Network {
        hidden: Layer::new(dev, &mut rng, [HIDDEN, INPUTS], Activation::Gelu)?,
        output: Layer::new(dev, &mut rng, [OUTPUTS, HIDDEN], Activation::None)?,
    };
    let fit = |network: &mut Network<D>| {
        training.iter().cycle().take(steps).try_for_each(|batch| network.learn(batch))?;
        network.loss(held_out)
    };

    let untrained = network.loss(held_out)?;
    let dense = fit(&mut network)?;
    for layer in [&mut network.hidden, &mut network.output] {
        layer.pruned = Some(dev.prune24(&layer.weights).run()?);
    }
    let pruned = network.loss(held_out)?;
    Ok([untrained, dense, pruned, fit(&mut network)?])
}

struct Layer<D: Backend> {
    /// `[outputs, inputs]`. Once the layer is pruned, only the kept positions count.
    weights: Tensor<f32, D>,
    pruned: Option<Sparse24<f32, D>>,
    bias: Tensor<f32, D>,
    activation: Activation,
    saved: Saved<f32, D>,
}

impl<D: Backend> Layer<D> {
    fn new(dev: &D, rng: &mut Rng, shape: [usize; 2], activation: Activation) -> Result<Self> {
        let (weights, bias) = (random(dev, rng, shape, shape[1])?, dev.zeros([shape[0]])?);
        Ok(Self { weights, pruned: None, bias, activation, saved: Saved::new() })
    }

    fn forward(
        &mut self,
        x: &Tensor<f32, D>,
        residual: Option<&Tensor<f32, D>>,
    ) -> Result<Tensor<f32, D>> {
        let weights = self.pruned.as_ref().map_or(self.weights.t().into(), Sparse24::t);
        let mut layer = x.device().matmul(x, weights).bias(&self.bias).activation(self.activation);
        if let Some(residual) = residual {
            layer = layer.residual(residual);
        }
        layer.run_saving(&mut self.saved)
    }

    /// Takes one step against `dy`, the gradient of the result, and returns the gradient of `x`.
    fn backward(&mut self, x: &Tensor<f32, D>, dy: &Tensor<f32, D>) -> Result<Tensor<f32, D>> {
        let back = self.saved.backward(dy)?;
        let weights = self.pruned.as_ref().map_or(self.weights.t().into(), Sparse24::t);
        let dx = back.grad_a(weights).run()?;

        let step = -LEARNING_RATE / BATCH as f64;
        back.grad_b(x).t().scale(step).add_into(&mut self.weights)?;
        back.grad_bias().scale(step).add_into(&mut self.bias)?;
        if let Some(pruned) = &mut self.pruned {
            x.device().refill24(&self.weights, pruned)?;
        }
        Ok(dx)
    }
}

struct Network<D: Backend> {
    hidden: Layer<D>,
    output: Layer<D>,
}

impl<D: Backend> Network<D> {
    /// The hidden layer's values, and the errors, which are the gradient of half their square.
    fn forward(&mut self, batch: &Batch<D>) -> Result<[Tensor<f32, D>; 2]> {
        let hidden = self.hidden.forward(&batch.inputs, None)?;
        let errors = self.output.forward(&hidden, Some(&batch.minus_targets))?;
        Ok([hidden, errors])
    }

    fn learn(&mut self, batch: &Batch<D>) -> Result<()> {
        let [hidden, errors] = self.forward(batch)?;
        let d_hidden = self.output.backward(&hidden, &errors)?;
        self.hidden.backward(&batch.inputs, &d_hidden).map(drop)
    }

    fn loss(&mut self, batch: &Batch<D>) -> Result<f32> {
        let [_, errors] = self.forward(batch)?;
        let row = errors.view_as([1, BATCH * OUTPUTS])?;
        let mean = errors.device().matmul(row, row.t()).alpha(1.0 / (BATCH * OUTPUTS) as f64);
        Ok(mean.run()?.to_vec()?[0])
    }
}

struct Batch<D: Backend> {
    inputs: Tensor<f32, D>,
    minus_targets: Tensor<f32, D>,
}

/// Random inputs, and as targets what a smaller random network makes of them.
fn examples<D: Backend>(dev: &D, rng: &mut Rng) -> Result<Vec<Batch<D>>> {
    let first = random(dev, rng, [12, INPUTS], INPUTS)?;
    let second = random(dev, rng, [OUTPUTS, 12], 12)?;
    let batch = |_| {
        let inputs = random(dev, rng, [BATCH, INPUTS], 1)?;
        let hidden = dev.matmul(&inputs, first.t()).activation(Activation::Relu).run()?;
        Ok(Batch { inputs, minus_targets: dev.matmul(&hidden, second.t()).alpha(-1.0).run()? })
    };
    (0..=BATCHES).map(batch).collect()
}

/// Uniform values, scaled so that a sum of `terms` of them has a variance of 1.
fn random<D: Backend>(
    dev: &D,
    rng: &mut Rng,
    shape: [usize; 2],
    terms: usize,
) -> Result<Tensor<f32, D>> {
    let bound = (3.0 / terms as f32).sqrt();
    let values: Vec<_> =
        (0..shape[0] * shape[1]).map(|_| bound * (2.0 * rng.f32() - 1.0)).collect();
    dev.upload(&values, shape)
}

#[test]
fn training_lowers_the_loss_and_recovers_from_pruning() -> Result<()> {
    let losses @ [untrained, dense, pruned, retrained] = experiment(&AnyDevice::auto()?, 400)?;
    assert!(dense < untrained / 10.0 && pruned > 2.0 * dense, "{losses:?}");
    assert!(retrained < pruned / 2.0, "{losses:?}");
    Ok(())
}
