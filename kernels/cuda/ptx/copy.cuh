// Asynchronous copies between global and shared memory: Hopper's copy engine (TMA) and `cp.async`.
#pragma once

#include "ptx/sync.cuh"

// A `CUtensorMap` of three dimensions: the contiguous one, the other, and the batch.
struct alignas(64) TensorMap {
    uint64_t opaque[16];
};

namespace tma {

DEVICE void prefetch_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

DEVICE void load(uint32_t to, const TensorMap& map, int3 at, Mbarrier landed) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(landed.address)
        : "memory");
}

// Has L2 drop first what a load brings in. Loads with any policy, even the normal one, are slower
// for data that several blocks read.
DEVICE uint64_t evict_first() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

DEVICE void load(uint32_t to, const TensorMap& map, int3 at, Mbarrier landed, uint64_t policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(landed.address), "l"(policy)
        : "memory");
}

// Has a load write its data, and signal its barrier, at the same addresses in both blocks of a
// cluster.
struct ToPair {};

DEVICE void load(uint32_t to, const TensorMap& map, int3 at, Mbarrier landed, ToPair) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(landed.address), "h"(uint16_t{3})
        : "memory");
}

DEVICE void load(uint32_t to, const void* from, int bytes, Mbarrier landed) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(to),
        "l"(from), "r"(bytes), "r"(landed.address)
        : "memory");
}

DEVICE void load(uint32_t to, const void* from, int bytes, Mbarrier landed, uint64_t policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;" ::"r"(to),
        "l"(from), "r"(bytes), "r"(landed.address), "l"(policy)
        : "memory");
}

DEVICE void load(uint32_t to, const void* from, int bytes, Mbarrier landed, ToPair) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1], %2, [%3], %4;" ::"r"(to),
        "l"(from), "r"(bytes), "r"(landed.address), "h"(uint16_t{3})
        : "memory");
}

// Shows this thread's stores to shared memory to the copy engine.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void store(const TensorMap& map, int3 at, uint32_t from) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(
            &map),
        "r"(at.x), "r"(at.y), "r"(at.z), "r"(from)
        : "memory");
}

DEVICE void wait_until_stores_have_read() {
    asm volatile("cp.async.bulk.commit_group;\n cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace tma

namespace async_copy {

// Writes 16 bytes: the first `bytes` from global memory, then zeros.
DEVICE void load(uint32_t to, const void* from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
}

// Writes one value, or zero if it is not `wanted`.
template <class T>
DEVICE void load_value(uint32_t to, const T* from, bool wanted) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from),
                 "n"(sizeof(T)), "r"(wanted ? int{sizeof(T)} : 0)
                 : "memory");
}

DEVICE void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

}  // namespace async_copy

DEVICE void prefetch_to_l2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
