// Barriers within a block, a cluster and a stream. Shared memory is named by 32-bit addresses.
#pragma once

#include "element.cuh"

#define DEVICE __device__ __forceinline__

DEVICE uint32_t shared_address(const void* pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A kernel may start while the one before it drains. It touches global memory only after this,
// which also lets the kernel after it start.
DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// True in one lane of a whole warp. The compiler then keeps that lane's work in uniform registers.
DEVICE bool elect_one() {
    int elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one; }"
                 : "=r"(elected));
    return elected;
}

// Tells the compiler that all lanes hold the same value.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// Keeps a value in a register, where the compiler would compute it again inside a loop.
DEVICE uint32_t opaque(uint32_t value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

// One of the block's hardware barriers, shared by `THREADS` threads.
template <int THREADS>
struct NamedBarrier {
    int id;

    DEVICE void arrive() const {
        asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
    }
    DEVICE void sync() const {
        asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
    }
};

namespace cluster {

// Orders no memory: the default form waits for the whole device to see this thread's stores.
DEVICE void arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

// Also shows this thread's stores to the blocks that wait.
DEVICE void arrive_releasing() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }

DEVICE void wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place as `address`, in the shared memory of block `rank`.
DEVICE uint32_t address_in(int rank, uint32_t address) {
    uint32_t remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
    return remote;
}

DEVICE int rank() {
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

// Arrives at any block's `Mbarrier`. A predicate is cheaper than a branch around the call.
DEVICE void arrive_at(uint32_t remote, bool wanted) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %1, 0;\n"
        "@wanted mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(remote),
        "r"(int{wanted})
        : "memory");
}

DEVICE float4 load(uint32_t remote) {
    float4 value;
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
                 : "r"(remote)
                 : "memory");
    return value;
}

}  // namespace cluster

// A barrier in shared memory that counts arrivals and copied bytes.
struct Mbarrier {
    uint32_t address;

    DEVICE void init(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
    }
    // Shows the initialised barriers to the copy engine and the cluster.
    static DEVICE void publish() {
        asm volatile("fence.mbarrier_init.release.cluster;\n fence.proxy.async.shared::cta;" ::
                         : "memory");
    }
    DEVICE void arrive_expecting(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address),
                     "r"(bytes)
                     : "memory");
    }
    DEVICE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }
    // Arrives once this thread's `cp.async` copies so far have landed.
    DEVICE void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address)
                     : "memory");
    }
    DEVICE void wait(uint32_t parity) const {
        asm volatile(
            "{ .reg .pred done;\n"
#if __CUDA_ARCH__ >= 900
            "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#else
            "again: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#endif
            "@!done bra again; }" ::"r"(address),
            "r"(parity)
            : "memory");
    }
};

// A position in a ring whose slots each have two barriers.
struct Cursor {
    int slot = 0;
    uint32_t parity = 0;

    DEVICE void advance(int slots) {
        if (++slot == slots) slot = 0, parity ^= 1;
    }
};
