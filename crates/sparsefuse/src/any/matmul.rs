use sparsefuse_core::ops::{
    Addend, Epilogue, Gating, Gemm, GemmOps, GemmOutput, GemmWeights, Matrix,
};
use sparsefuse_core::{Device, Element, Result};

use super::AnyDevice;
use super::buffer::{AnyPacked, matrix, operand, output};

impl GemmOps for AnyDevice {
    type Prepacked<T: Element> = AnyPacked;
    type Packed24<T: Element> = AnyPacked;

    fn gemm_kernels(&self) -> Vec<&'static str> {
        with_device!(self, device => device.gemm_kernels())
    }

    fn choose_gemm<T: Element>(&self, call: Gemm<'_, T, Self>) -> Result<String> {
        with_device!(self, device => device.choose_gemm(gemm(device, call)?))
    }

    #[inline]
    fn launch_gemm<T: Element>(&self, call: Gemm<'_, T, Self>) -> Result<()> {
        with_device!(self, device => device.launch_gemm(gemm(device, call)?))
    }

    fn launch_prepack<T: Element>(&self, weights: Matrix<'_, T, Self>) -> Result<AnyPacked> {
        with_device!(self, device => {
            device.launch_prepack(matrix(device, weights)?).map(AnyPacked::new)
        })
    }
}

/// This and its parts are inlined, since moving them about would show in a small product's time.
#[inline(always)]
fn gemm<'a, T: Element, D: GemmOps>(
    device: &D,
    call: Gemm<'a, T, AnyDevice>,
) -> Result<Gemm<'a, T, D>> {
    let gating = |any: Gating<'a, T, AnyDevice>| {
        let bias = any.bias.map(|any| operand(device, "gated_bias", &any)).transpose()?;
        Ok(Gating { weights: weights(device, "gated", any.weights)?, bias })
    };
    let Gemm { batches, m, n, k, allow_tf32, kernel, .. } = call;
    Ok(Gemm {
        batches,
        m,
        n,
        k,
        a: operand(device, "a", &call.a)?,
        weights: weights(device, "b", call.weights)?,
        gating: if let Some(any) = call.gating { Some(gating(any)?) } else { None },
        epilogue: epilogue(device, call.epilogue)?,
        out: match call.out {
            GemmOutput::Same(any) => GemmOutput::Same(output(device, any)?),
            GemmOutput::F32(any) => GemmOutput::F32(output(device, any)?),
        },
        allow_tf32,
        kernel,
    })
}

#[inline(always)]
fn weights<'a, T: Element, D: GemmOps>(
    device: &D,
    name: &'static str,
    any: GemmWeights<'a, T, AnyDevice>,
) -> Result<GemmWeights<'a, T, D>> {
    Ok(match any {
        GemmWeights::Dense(any) => GemmWeights::Dense(operand(device, name, &any)?),
        GemmWeights::Prepacked(any) => GemmWeights::Prepacked(any.weights.open(device, name)?),
        GemmWeights::Sparse24(any) => GemmWeights::Sparse24(any.weights.open(device, name)?),
    })
}

#[inline(always)]
pub(super) fn addend<'a, T: Element, D: Device>(
    device: &D,
    name: &'static str,
    any: Addend<'a, T, AnyDevice>,
) -> Result<Addend<'a, T, D>> {
    match any {
        Addend::Operand(any) => operand(device, name, &any).map(Addend::Operand),
        Addend::Output => Ok(Addend::Output),
    }
}

#[inline(always)]
pub(super) fn epilogue<'a, T: Element, D: Device>(
    device: &D,
    Epilogue { alpha, beta, c, bias, activation, residual }: Epilogue<'a, T, AnyDevice>,
) -> Result<Epilogue<'a, T, D>> {
    Ok(Epilogue {
        alpha,
        beta,
        c: if let Some(any) = c { Some(addend(device, "c", any)?) } else { None },
        bias: if let Some(any) = bias { Some(operand(device, "bias", &any)?) } else { None },
        activation,
        residual: if let Some(any) = residual {
            Some(addend(device, "residual", any)?)
        } else {
            None
        },
    })
}
