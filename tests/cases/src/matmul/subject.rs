//! The dense and 2:4 calls of a device, through its public API, with the types erased.

use std::marker::PhantomData;
use std::sync::Arc;

use sparsefuse_core::ops::Sparse24Ops;
use sparsefuse_core::{
    Activation, DType, Element, Layout, Result, Tensor, View, ViewMut, Weights, with_element,
};
use sparsefuse_ops_gemm::{Matmul, MatmulExt, Prepacked};
use sparsefuse_ops_sparse::{Sparse24, Sparse24Ext, Sparse24Matrix};

use super::case::{Case, Form};
use crate::array::Stored;
use crate::runner::Typed;
use crate::values::Values;

/// Which call runs a product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    Run,
    RunInto,
    AddInto,
    Update,
}

/// How `[N, K]` weights become 2:4.
pub enum Source {
    Prune(Stored, By<Stored>),
    /// The second is pruned over the first.
    PruneInto(Stored, Stored, By<Stored>),
    /// The second fills the pattern of the first.
    Refill(Stored, Stored),
    Compress(Stored),
    Import([usize; 2], Values, Vec<u32>),
}

/// What pruning ranks by.
#[derive(Clone)]
pub enum By<A> {
    Magnitude,
    ColumnScales(A),
    Scores(A),
    Mask(A),
}

/// `[.., N, K]` weights.
pub enum HostWeights {
    Dense(Stored),
    Prepacked(Stored),
    Sparse24(Box<Source>),
}

pub struct Call {
    pub a: Stored,
    pub weights: HostWeights,
    pub alpha: f64,
    pub beta: Option<f64>,
    pub c: Option<Stored>,
    pub bias: Option<Stored>,
    pub activation: Activation,
    pub gating: Option<HostWeights>,
    pub gating_bias: Option<Stored>,
    pub residual: Option<Stored>,
    pub f32_output: bool,
    pub allow_tf32: bool,
    pub finish: Finish,
    /// Absent exactly for [`Finish::Run`].
    pub out: Option<Stored>,
}

/// 2:4 weights, exported and decompressed.
pub struct Unpacked {
    pub values: Stored,
    pub metadata: Vec<u32>,
    pub dense: Stored,
}

pub trait Subject: Send + Sync {
    /// The contract lets wgpu flush them.
    fn keeps_subnormals(&self) -> bool;

    fn kernels(&self) -> Vec<&'static str>;

    fn matmul(&self, call: &Call, kernel: Option<&str>) -> Result<Stored>;

    /// The kernel that `call` runs, given an output.
    fn explain(&self, call: &Call, kernel: Option<&str>) -> Result<String>;

    /// Feeds each layer's result to the next with no wait between, and returns all results.
    fn chain(&self, input: &Stored, layers: &[HostWeights]) -> Result<Vec<Stored>>;

    /// Decompresses into `out` if there is one.
    fn round_trip24(&self, source: &Source, out: Option<&Stored>) -> Result<Unpacked>;
}

pub type Subjects = [Arc<Typed<dyn Subject>>; 4];

pub fn subjects<D: Sparse24Ops>(device: &D) -> Subjects {
    DType::ALL.map(|dtype| {
        let subject: Box<dyn Subject> =
            with_element!(dtype, T => Box::new(On::<T, D>(device.clone(), PhantomData)));
        Typed::new(dtype, subject, probe)
    })
}

fn probe(subject: &(dyn Subject + 'static), dtype: DType) -> Result<()> {
    subject.matmul(&Case::new([1, 1, 1]).call(dtype, Form::Dense), None).map(drop)
}

pub struct On<T, D>(pub D, pub PhantomData<T>);

/// A [`Stored`] on the device.
pub struct Uploaded<T: Element, D: Sparse24Ops>(pub Tensor<T, D>, pub Layout);

impl<T: Element, D: Sparse24Ops> Uploaded<T, D> {
    pub fn new(device: &D, stored: &Stored) -> Result<Self> {
        let values = stored.memory.as_slice::<T>();
        Ok(Self(device.upload(values, [values.len()])?, stored.layout))
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_, T, D>> {
        self.0.device().clone().view_mut(self.0.memory_mut(), self.1)
    }

    pub fn view(&self) -> Result<View<'_, T, D>> {
        self.0.device().view(self.0.memory(), self.1)
    }

    pub fn download(&self) -> Result<Stored> {
        Ok(Stored { layout: self.1, memory: Values::new(self.0.to_vec()?) })
    }
}

enum DeviceWeights<T: Element, D: Sparse24Ops> {
    Dense(Box<Uploaded<T, D>>),
    Prepacked(Prepacked<T, D>),
    Sparse24(Sparse24<T, D>),
}

impl<T: Element, D: Sparse24Ops> DeviceWeights<T, D> {
    fn t(&self) -> Result<Weights<'_, T, D>> {
        Ok(match self {
            Self::Dense(weights) => weights.view()?.t().into(),
            Self::Prepacked(weights) => weights.t(),
            Self::Sparse24(weights) => weights.t(),
        })
    }
}

pub fn download<T: Element, D: Sparse24Ops>(tensor: &Tensor<T, D>) -> Result<Stored> {
    Ok(Stored::packed(&tensor.shape(), tensor.to_vec()?))
}

impl<T: Element, D: Sparse24Ops> On<T, D> {
    pub fn upload<E: Element>(&self, stored: &Stored) -> Result<Uploaded<E, D>> {
        Uploaded::new(&self.0, stored)
    }

    pub fn upload_any<E: Element>(
        &self,
        stored: Option<&Stored>,
    ) -> Result<Option<Uploaded<E, D>>> {
        stored.map(|stored| self.upload(stored)).transpose()
    }

    fn prune(
        &self,
        dense: &Stored,
        by: &By<Stored>,
        out: Option<Sparse24<T, D>>,
    ) -> Result<Sparse24<T, D>> {
        let (scores, mask);
        let weights = self.upload(dense)?;
        let mut prune = self.0.prune24(weights.view()?);
        match by {
            By::Magnitude => {}
            By::ColumnScales(stored) => {
                scores = self.upload(stored)?;
                prune = prune.column_scales(scores.view()?);
            }
            By::Scores(stored) => {
                scores = self.upload(stored)?;
                prune = prune.scores(scores.view()?);
            }
            By::Mask(stored) => {
                mask = self.upload(stored)?;
                prune = prune.mask(mask.view()?);
            }
        }
        match out {
            Some(mut out) => prune.run_into(&mut out).map(|()| out),
            None => prune.run(),
        }
    }

    fn pack24(&self, source: &Source) -> Result<Sparse24<T, D>> {
        let by_magnitude = |weights| self.prune(weights, &By::Magnitude, None);
        match source {
            Source::Prune(weights, by) => self.prune(weights, by, None),
            Source::PruneInto(earlier, weights, by) => {
                self.prune(weights, by, Some(by_magnitude(earlier)?))
            }
            Source::Refill(earlier, weights) => {
                let mut out = by_magnitude(earlier)?;
                self.0.refill24(self.upload(weights)?.view()?, &mut out).map(|()| out)
            }
            Source::Compress(weights) => self.0.compress24(self.upload(weights)?.view()?),
            Source::Import(shape, values, metadata) => {
                let values = values.as_slice::<T>().to_vec();
                self.0.import24(&Sparse24Matrix::new(*shape, values, metadata.clone())?)
            }
        }
    }

    fn weights(&self, weights: &HostWeights) -> Result<DeviceWeights<T, D>> {
        Ok(match weights {
            HostWeights::Dense(weights) => DeviceWeights::Dense(self.upload(weights)?.into()),
            HostWeights::Prepacked(weights) => {
                DeviceWeights::Prepacked(self.0.prepack(self.upload(weights)?.view()?)?)
            }
            HostWeights::Sparse24(source) => DeviceWeights::Sparse24(self.pack24(source)?),
        })
    }

    /// Runs `call`, or with an `explanation` to fill, only names its kernel.
    fn run(
        &self,
        call: &Call,
        kernel: Option<&str>,
        explanation: Option<&mut String>,
    ) -> Result<Stored> {
        let (a, weights) = (self.upload(&call.a)?, self.weights(&call.weights)?);
        let c = self.upload_any(call.c.as_ref())?;
        let bias = self.upload_any(call.bias.as_ref())?;
        let residual = self.upload_any(call.residual.as_ref())?;
        let gating = call.gating.as_ref().map(|weights| self.weights(weights)).transpose()?;
        let gating_bias = self.upload_any(call.gating_bias.as_ref())?;
        let mut matmul =
            self.0.matmul(a.view()?, weights.t()?).alpha(call.alpha).activation(call.activation);
        if let Some(beta) = call.beta {
            matmul = matmul.beta(beta);
        }
        if let Some(c) = &c {
            matmul = matmul.c(c.view()?);
        }
        if let Some(bias) = &bias {
            matmul = matmul.bias(bias.view()?);
        }
        if let Some(residual) = &residual {
            matmul = matmul.residual(residual.view()?);
        }
        if let Some(gating) = &gating {
            matmul = matmul.gated(gating.t()?);
        }
        if let Some(bias) = &gating_bias {
            matmul = matmul.gated_bias(bias.view()?);
        }
        if call.allow_tf32 {
            matmul = matmul.allow_tf32();
        }
        if let Some(kernel) = kernel {
            matmul = matmul.kernel(kernel);
        }
        match call.f32_output {
            true => self.finish(matmul.f32_output(), call, explanation),
            false => self.finish(matmul, call, explanation),
        }
    }

    fn finish<O: Element>(
        &self,
        matmul: Matmul<T, D, O>,
        call: &Call,
        explanation: Option<&mut String>,
    ) -> Result<Stored> {
        let Some(mut out) = self.upload_any(call.out.as_ref())? else {
            return download(&matmul.run()?);
        };
        let view = out.view_mut()?;
        match (explanation, call.finish) {
            (Some(explanation), _) => *explanation = matmul.explain(view)?,
            (None, Finish::Run | Finish::RunInto) => matmul.run_into(view)?,
            (None, Finish::AddInto) => matmul.add_into(view)?,
            (None, Finish::Update) => matmul.update(view)?,
        }
        out.download()
    }
}

impl<T: Element, D: Sparse24Ops> Subject for On<T, D> {
    fn keeps_subnormals(&self) -> bool {
        !self.0.name().starts_with("wgpu")
    }

    fn kernels(&self) -> Vec<&'static str> {
        self.0.gemm_kernels()
    }

    fn matmul(&self, call: &Call, kernel: Option<&str>) -> Result<Stored> {
        self.run(call, kernel, None)
    }

    fn explain(&self, call: &Call, kernel: Option<&str>) -> Result<String> {
        let mut explanation = String::new();
        self.run(call, kernel, Some(&mut explanation))?;
        Ok(explanation)
    }

    fn chain(&self, input: &Stored, layers: &[HostWeights]) -> Result<Vec<Stored>> {
        let (input, mut weights, mut results) = (self.upload(input)?, Vec::new(), Vec::new());
        for layer in layers {
            weights.push(self.weights(layer)?);
        }
        for layer in &weights {
            let x = results.last().map_or(input.view()?, Tensor::view);
            results.push(self.0.matmul(x, layer.t()?).activation(Activation::Tanh).run()?);
        }
        results.iter().map(download).collect()
    }

    fn round_trip24(&self, source: &Source, out: Option<&Stored>) -> Result<Unpacked> {
        let packed = self.pack24(source)?;
        let dense = match self.upload_any(out)? {
            Some(mut out) => {
                self.0.decompress24_into(&packed, out.view_mut()?)?;
                out.download()?
            }
            None => download(&self.0.decompress24(&packed)?)?,
        };
        let (values, metadata) = self.0.export24(&packed)?.into_parts();
        Ok(Unpacked { values: Stored::packed(&[values.len()], values), metadata, dense })
    }
}
