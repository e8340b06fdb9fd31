// The four element types, and the types that their sums are kept in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#include <type_traits>

using f16 = __half;
using bf16 = __nv_bfloat16;
using f32 = float;
using f64 = double;

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, f64>, f64, f32>;

template <class T>
__device__ __forceinline__ Accumulator<T> widen(T value) {
    return static_cast<Accumulator<T>>(value);
}

// Rounds to nearest, ties to even.
template <class T>
__device__ __forceinline__ T narrow(Accumulator<T> value) {
    return static_cast<T>(value);
}
