//! Compares a dense result with its reference, and the memory around it with the poison.

use sparsefuse_core::accuracy::Expected;
use sparsefuse_core::{Element, Layout, with_element};

use crate::array::{Stored, coordinates, for_each_element};
use crate::report::{Faults, Verdict};
use crate::values::{poison, same_bits};

/// One period of what a result must hold.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    Near(&'a [Expected]),
    Bits(&'a [f64]),
}

pub fn compare(actual: Stored, shape: &[usize], period: &[usize], wanted: Wanted) -> Verdict {
    let Stored { layout, memory } = actual;
    if **layout.shape() != *shape {
        return Err(format!("the result has shape {:?}, not {shape:?}", layout.shape()));
    }
    with_element!(memory.dtype(), T => compare_as::<T>(memory.into_vec(), &layout, period, wanted))
}

fn compare_as<T: Element>(
    mut memory: Vec<T>,
    layout: &Layout,
    period: &[usize],
    wanted: Wanted,
) -> Verdict {
    let (shape, poison) = (layout.shape(), poison::<T>());
    let mut accepted = vec![None; period.iter().product()];
    let mut faults = Faults::default();
    let (mut lowest, mut highest) = (shape.to_vec(), vec![0; shape.len()]);
    let mut judge = |actual: T, cell: usize, position: usize| {
        let right = match wanted {
            Wanted::Near(block) => block[cell].accepts(actual),
            Wanted::Bits(block) => same_bits(actual, T::from_f64(block[cell])),
        };
        if !right {
            let index = coordinates(shape, position);
            for (axis, &at) in index.iter().enumerate() {
                (lowest[axis], highest[axis]) = (lowest[axis].min(at), highest[axis].max(at));
            }
            let note = if same_bits(actual, poison) { " (poison)" } else { "" };
            faults.add(|| format!("{index:?} is {actual:?}{note}, expected {}", wanted.show(cell)));
        }
        right
    };
    for_each_element(layout, period, |slot, cell, position| {
        let actual = std::mem::replace(&mut memory[slot], poison);
        let seen = accepted[cell].is_some_and(|accepted| same_bits(accepted, actual));
        if !seen && judge(actual, cell, position) {
            accepted[cell] = Some(actual);
        }
    });
    faults.verdict(|| {
        format!("wrong elements of {}, from {lowest:?} to {highest:?}", shape.count())
    })?;

    let mut strays = Faults::default();
    for (slot, value) in memory.iter().enumerate().filter(|(_, value)| !same_bits(**value, poison))
    {
        strays.add(|| format!("buffer[{slot}] is {value:?}"));
    }
    strays.verdict(|| "writes outside the output".into())
}

impl Wanted<'_> {
    fn show(self, cell: usize) -> String {
        match self {
            Self::Near(block) => format!("{:?} ± {:.1e}", block[cell].value, block[cell].tolerance),
            Self::Bits(block) => format!("the bits of {:?}", block[cell]),
        }
    }
}
