//! Weights of one type on one device, behind a trait that hides both.

use std::any::Any;

use candle_core::{Result, Tensor, bail};
use sparsefuse::prelude::*;

use crate::bridge::{Bridge, Scalar, Wrap};
use crate::{Checkpoint, Linear};

/// Where weights come from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Dense(&'a Tensor),
    Prune { weights: &'a Tensor, scales: Option<&'a Tensor> },
    Compress(&'a Tensor),
    Checkpoint(&'a Checkpoint, &'a str),
}

/// `layer(x) ⊙ factor(x) + residual`, whose tensors all have the weights' type and device.
pub struct Call<'a> {
    pub layer: &'a Linear,
    pub x: &'a Tensor,
    pub factor: Option<&'a Linear>,
    pub residual: Option<&'a Tensor>,
}

pub trait AnyStored: Any + Send + Sync {
    fn shape(&self) -> [usize; 2];
    fn is_sparse(&self) -> bool;
    fn multiply(&self, call: &Call<'_>) -> Result<Tensor>;
    fn decompress(&self) -> Result<Tensor>;
}

pub struct Stored<T: Scalar, B: Bridge> {
    form: Form<T, B::Device>,
    bridge: B,
}

enum Form<T: Element, D: Backend> {
    Dense(Prepacked<T, D>),
    Sparse(Sparse24<T, D>),
}

impl<T: Scalar, B: Bridge> Stored<T, B> {
    pub fn new(bridge: B, source: Source<'_>) -> Result<Self> {
        let device = bridge.device();
        let form = match source {
            Source::Dense(weights) => {
                device.prepack(bridge.view(&weights.storage_and_layout())?).map(Form::Dense)
            }
            Source::Compress(weights) => {
                device.compress24(bridge.view(&weights.storage_and_layout())?).map(Form::Sparse)
            }
            Source::Prune { weights, scales } => {
                let (weights, scales) =
                    (weights.storage_and_layout(), scales.map(Tensor::storage_and_layout));
                let mut prune = device.prune24(bridge.view(&weights)?);
                if let Some(scales) = &scales {
                    prune = prune.column_scales(bridge.view(scales)?);
                }
                prune.run().map(Form::Sparse)
            }
            Source::Checkpoint(checkpoint, name) if checkpoint.entry(name).wrap()?.is_packed => {
                Ok(Form::Sparse(checkpoint.load24(device, name).wrap()?))
            }
            Source::Checkpoint(checkpoint, name) => {
                let dense = checkpoint.load(device, name).wrap()?;
                match device.compress24(&dense) {
                    // A group has three non-zeros, so these weights were never pruned.
                    Err(Error::Invalid { .. }) => device.prepack(&dense).map(Form::Dense),
                    compressed => compressed.map(Form::Sparse),
                }
            }
        };
        Ok(Self { form: form.wrap()?, bridge })
    }

    fn operand(&self) -> sparsefuse::Weights<'_, T, B::Device> {
        match &self.form {
            Form::Dense(weights) => weights.t(),
            Form::Sparse(weights) => weights.t(),
        }
    }
}

impl<T: Scalar, B: Bridge> AnyStored for Stored<T, B> {
    fn shape(&self) -> [usize; 2] {
        match &self.form {
            Form::Dense(weights) => weights.shape(),
            Form::Sparse(weights) => weights.shape(),
        }
    }

    fn is_sparse(&self) -> bool {
        matches!(self.form, Form::Sparse(_))
    }

    fn multiply(&self, &Call { layer, x, factor, residual }: &Call<'_>) -> Result<Tensor> {
        let bridge = &self.bridge;
        let held_x = x.storage_and_layout();
        let [bias, factor_bias, residual] = [layer.bias(), factor.and_then(Linear::bias), residual]
            .map(|tensor| tensor.map(Tensor::storage_and_layout));

        let product = bridge.device().matmul(bridge.view(&held_x)?, self.operand());
        let mut product = product.activation(layer.activation());
        if let Some(bias) = &bias {
            product = product.bias(bridge.view(bias)?);
        }
        if let Some(factor) = factor {
            let stored: &dyn Any = factor.weights().stored();
            let Some(stored) = stored.downcast_ref::<Self>() else {
                bail!("a gated layer's weights differ in type or device")
            };
            product = product.gated(stored.operand());
        }
        if let Some(bias) = &factor_bias {
            product = product.gated_bias(bridge.view(bias)?);
        }
        if let Some(residual) = &residual {
            product = product.residual(bridge.view(residual)?);
        }
        let mut shape = x.dims().to_vec();
        shape.pop();
        shape.push(self.shape()[0]);
        bridge.new_tensor(&shape, &|out| product.run_into(out))
    }

    fn decompress(&self) -> Result<Tensor> {
        let Form::Sparse(weights) = &self.form else { bail!("found dense weights, expected 2:4") };
        let device = self.bridge.device();
        self.bridge.new_tensor(&weights.shape(), &|out| device.decompress24_into(weights, out))
    }
}
