use sparsefuse_core::ops::{Exchange, Matrix, MatrixMut, Ranking, Sparse24Ops};
use sparsefuse_core::{Device, Element, Result};

use super::AnyDevice;
use super::buffer::{AnyPacked, matrix, operand, output};

impl Sparse24Ops for AnyDevice {
    fn launch_prune24<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
        by: Ranking<'_, T, Self>,
    ) -> Result<AnyPacked> {
        with_device!(self, device => {
            device.launch_prune24(matrix(device, dense)?, ranking(device, by)?).map(AnyPacked::new)
        })
    }

    fn launch_prune24_into<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
        by: Ranking<'_, T, Self>,
        out: &mut AnyPacked,
    ) -> Result<()> {
        with_device!(self, device => {
            let out = out.weights.open_mut(device, "out")?;
            device.launch_prune24_into(matrix(device, dense)?, ranking(device, by)?, out)
        })
    }

    fn find_crowded_group<T: Element>(
        &self,
        dense: Matrix<'_, T, Self>,
    ) -> Result<Option<[usize; 2]>> {
        with_device!(self, device => device.find_crowded_group(matrix(device, dense)?))
    }

    fn launch_decompress24<T: Element>(
        &self,
        packed: &AnyPacked,
        out: MatrixMut<'_, T, Self>,
    ) -> Result<()> {
        with_device!(self, device => {
            let out = MatrixMut { shape: out.shape, elements: output(device, out.elements)? };
            device.launch_decompress24(packed.weights.open(device, "weights")?, out)
        })
    }

    fn pack_exchange<T: Element>(&self, weights: Exchange<'_, T>) -> Result<AnyPacked> {
        with_device!(self, device => device.pack_exchange(weights).map(AnyPacked::new))
    }

    fn unpack_exchange<T: Element>(&self, packed: &AnyPacked) -> Result<(Vec<T>, Vec<u32>)> {
        with_device!(self, device => device.unpack_exchange(packed.weights.open(device, "weights")?))
    }
}

fn ranking<'a, T: Element, D: Device>(
    device: &D,
    any: Ranking<'a, T, AnyDevice>,
) -> Result<Ranking<'a, T, D>> {
    Ok(match any {
        Ranking::Magnitude => Ranking::Magnitude,
        Ranking::ColumnScales(any) => {
            Ranking::ColumnScales(operand(device, "column_scales", &any)?)
        }
        Ranking::Scores(any) => Ranking::Scores(operand(device, "scores", &any)?),
        Ranking::Mask(any) => Ranking::Mask(operand(device, "mask", &any)?),
        Ranking::Unchanged => Ranking::Unchanged,
    })
}
