//! Products whose operands are views into one pool of values, so that a case uploads nothing.

use std::any::Any;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use serde::Deserialize;
use serde_json::{Value, json};
use sparsefuse::prelude::*;
use sparsefuse::reference::{Product, decompress24, prune24};
use sparsefuse::{AnyBuffer, with_element};
use sparsefuse_cli::timing::{NormalMatrix, WeightForm};

use crate::Result;
use crate::cases::Form;

/// The pool repeats after this many values: a prime, so that no stride is a multiple of it.
const PERIOD: usize = 262_139;

/// A matrix with batches, somewhere in the pool. All numbers count elements.
#[derive(Clone, Copy, Debug, Deserialize)]
struct Place {
    shape: [usize; 3],
    strides: [usize; 3],
    offset: usize,
}

impl Place {
    fn layout(self) -> sparsefuse::Result<Layout> {
        Ok(Layout::strided(self.shape, self.strides)?.at(self.offset))
    }

    /// The first batch alone.
    fn matrix(self) -> sparsefuse::Result<Layout> {
        Ok(Layout::strided(&self.shape[1..], &self.strides[1..])?.at(self.offset))
    }

    /// Broadcasts along extents of 1.
    fn index(self, position: [usize; 3]) -> usize {
        let steps = (0..3).map(|axis| position[axis] % self.shape[axis] * self.strides[axis]);
        self.offset + steps.sum::<usize>()
    }
}

/// `x · wᵀ` with any epilogue. Each of `weights` is one call of a sample.
#[derive(Debug, Deserialize)]
pub(crate) struct Strided {
    dtype: String,
    form: Form,
    x: Place,
    weights: Vec<Place>,
    gating: Vec<Place>,
    bias: Option<Place>,
    c: Option<Place>,
    residual: Option<Place>,
    activation: String,
    out: Place,
    /// How often a sample goes through `weights`.
    rounds: usize,
    pool_bytes: usize,
}

struct Pool<T: Element> {
    period: Vec<T>,
    inputs: AnyBuffer<T>,
    outputs: AnyBuffer<T>,
}

impl<T: Element> Pool<T> {
    fn new(device: &AnyDevice, bytes: usize) -> Result<Self> {
        let len = bytes / size_of::<T>();
        let period = NormalMatrix::<T>::new([1, PERIOD], 0.25, 1).row(0);
        let (source, mut inputs) = (device.buffer_from(&period)?, device.allocate::<T>(len)?);
        for start in (0..len).step_by(PERIOD) {
            device.copy::<T>(&source, 0..PERIOD.min(len - start), &mut inputs, start)?;
        }
        Ok(Self { period, inputs, outputs: device.allocate_zeroed(len)? })
    }

    fn get(&self, place: Place, position: [usize; 3]) -> T {
        self.period[place.index(position) % PERIOD]
    }

    fn row(&self, place: Place, batch: usize, row: usize) -> Vec<T> {
        (0..place.shape[2]).map(|column| self.get(place, [batch, row, column])).collect()
    }
}

/// One pool for each element type, made on first use.
#[derive(Debug, Default)]
pub struct Pools(HashMap<DType, Box<dyn Any>>);

impl Strided {
    pub(crate) fn answer(
        &self,
        device: &AnyDevice,
        pools: &mut Pools,
        samples: usize,
    ) -> Result<Value> {
        let dtype = self.dtype.parse()?;
        with_element!(dtype, T => {
            let pool = match pools.0.entry(dtype) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Box::new(Pool::<T>::new(device, self.pool_bytes)?)),
            };
            self.time::<T>(device, pool.downcast_mut().ok_or("a pool of another type")?, samples)
        })
    }

    fn time<T: Element>(
        &self,
        device: &AnyDevice,
        pool: &mut Pool<T>,
        samples: usize,
    ) -> Result<Value> {
        let inputs = &pool.inputs;
        let view = |place: Place| device.view::<T>(inputs, place.layout()?);
        let form = WeightForm::from(self.form);
        let store = |place: &Place| {
            let layout = if place.shape[0] == 1 { place.matrix() } else { place.layout() };
            form.of(device, device.view::<T>(inputs, layout?)?)
        };
        let weights = self.weights.iter().map(store).collect::<sparsefuse::Result<Vec<_>>>()?;
        let gating = self.gating.iter().map(store).collect::<sparsefuse::Result<Vec<_>>>()?;
        let mut products = Vec::new();
        for (copy, weights) in weights.iter().enumerate() {
            let mut product =
                device.matmul(view(self.x)?, weights.t()).activation(self.activation.parse()?);
            if let Some(Place { shape: [.., n], offset, .. }) = self.bias {
                product = product.bias(device.view::<T>(inputs, Layout::packed([n])?.at(offset))?);
            }
            if let Some(gating) = gating.get(copy) {
                product = product.gated(gating.t());
            }
            if let Some(c) = self.c {
                product = product.c(view(c)?);
            }
            if let Some(residual) = self.residual {
                product = product.residual(view(residual)?);
            }
            products.push(product);
        }

        let mut out = device.view_mut::<T>(&mut pool.outputs, self.out.layout()?)?;
        let kernel = products.first().ok_or("no weights")?.explain(&mut out)?;
        let calls = self.rounds * products.len();
        let mut times = device.time(samples, &mut || {
            products.iter().cycle().take(calls).try_for_each(|product| product.run_into(&mut out))
        })?;
        times.sort_unstable();
        self.check(device, pool)?;
        Ok(json!({ "us": times[samples / 2].as_secs_f64() * 1e6 / calls as f64, "note": kernel }))
    }

    /// Compares the first element of the last call, a middle one and the last with the reference.
    fn check<T: Element>(&self, device: &AnyDevice, pool: &Pool<T>) -> Result<()> {
        let widen = |values: Vec<T>| values.iter().map(|value| value.to_f64()).collect::<Vec<_>>();
        for halves in 0..=2 {
            let position @ [batch, row, column] = self.out.shape.map(|len| (len - 1) * halves / 2);
            let weights = |copies: &[Place]| -> Result<_> {
                let Some(&last) = copies.last() else { return Ok(None) };
                let values = pool.row(last, batch, column);
                Ok(Some(widen(match self.form {
                    Form::Sparse24 => decompress24(&prune24(&values, [1, values.len()])?),
                    _ => values,
                })))
            };
            let term = |place: Option<Place>| place.map(|it| vec![pool.get(it, position).to_f64()]);
            let (x, w) = (widen(pool.row(self.x, batch, row)), weights(&self.weights)?);
            let [bias, c, residual] = [self.bias, self.c, self.residual].map(term);
            let expected = Product {
                bias: bias.as_deref(),
                c: c.as_deref(),
                beta: 1.0,
                activation: self.activation.parse()?,
                gating: weights(&self.gating)?.as_deref(),
                residual: residual.as_deref(),
                ..Product::new(T::DTYPE, [1, 1, x.len()], &x, &w.unwrap_or_default())
            }
            .elements()[0];
            let index = self.out.index(position);
            let actual = device.read::<T>(&pool.outputs, index..index + 1)?[0];
            if !expected.accepts(actual) {
                return Err(format!("{actual} at {position:?}, not {}", expected.value).into());
            }
        }
        Ok(())
    }
}
