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

    fn launch_gemm<T: Element>(&self, call: Gemm<'_, T, Self>) -> Result<()> {
        with_device!(self, device => device.launch_gemm(gemm(device, call)?))
    }

    fn launch_prepack<T: Element>(&self, weights: Matrix<'_, T, Self>) -> Result<AnyPacked> {
        with_device!(self, device => {
            device.launch_prepack(matrix(device, weights)?).map(AnyPacked::new)
        })
    }
}

fn gemm<'a, T: Element, D: GemmOps>(
    device: &D,
    call: Gemm<'a, T, AnyDevice>,
) -> Result<Gemm<'a, T, D>> {
    let weights = |name, any: GemmWeights<'a, T, AnyDevice>| match any {
        GemmWeights::Dense(any) => operand(device, name, &any).map(GemmWeights::Dense),
        GemmWeights::Prepacked(any) => any.weights.open(device, name).map(GemmWeights::Prepacked),
        GemmWeights::Sparse24(any) => any.weights.open(device, name).map(GemmWeights::Sparse24),
    };
    let gating = |any: Gating<'a, T, AnyDevice>| {
        let bias = any.bias.map(|any| operand(device, "gated_bias", &any)).transpose()?;
        Ok(Gating { weights: weights("gated", any.weights)?, bias })
    };
    let Gemm { batches, m, n, k, allow_tf32, kernel, .. } = call;
    Ok(Gemm {
        batches,
        m,
        n,
        k,
        a: operand(device, "a", &call.a)?,
        weights: weights("b", call.weights)?,
        gating: call.gating.map(gating).transpose()?,
        epilogue: epilogue(device, call.epilogue)?,
        out: match call.out {
            GemmOutput::Same(any) => GemmOutput::Same(output(device, any)?),
            GemmOutput::F32(any) => GemmOutput::F32(output(device, any)?),
        },
        allow_tf32,
        kernel,
    })
}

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

pub(super) fn epilogue<'a, T: Element, D: Device>(
    device: &D,
    Epilogue { alpha, beta, c, bias, activation, residual }: Epilogue<'a, T, AnyDevice>,
) -> Result<Epilogue<'a, T, D>> {
    Ok(Epilogue {
        alpha,
        beta,
        c: c.map(|any| addend(device, "c", any)).transpose()?,
        bias: bias.map(|any| operand(device, "bias", &any)).transpose()?,
        activation,
        residual: residual.map(|any| addend(device, "residual", any)).transpose()?,
    })
}
