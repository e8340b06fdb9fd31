// Pieces that the accumulators share: a hash set of columns, and sums in a fixed order.
#pragma once

#include "spgemm/products.cuh"

namespace spgemm {

// Finds or claims the slots of a batch's columns in a table of 2^bits, at least 32, that never
// fills. Returns how many of this thread's were new.
template <u32 STEPS>
DEVICE u32 insert(u32* table, u32 bits, const u32 (&columns)[STEPS], u32 (&slots)[STEPS]) {
    u32 held[STEPS], claimed = 0;
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
        // Swapping NONE for NONE is harmless, and cheaper than a branch.
        slots[step] = columns[step] == NONE ? lane() : columns[step] * 0x9e3779b1u >> (32 - bits);
        held[step] = atomicCAS(table + slots[step], NONE, columns[step]);
    }
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
        const u32 column = columns[step];
        if (column == NONE) held[step] = slots[step] = NONE;
        for (u32 stride = 1; held[step] != NONE && held[step] != column; stride++) {
            slots[step] = (slots[step] + stride) & ((1u << bits) - 1);
            held[step] = atomicCAS(table + slots[step], NONE, column);
        }
        // Without this the lanes stay apart, and run the later steps one group at a time.
        __syncwarp();
        claimed += held[step] != column;
    }
    return claimed;
}

// For a warp that has its sums to itself.
struct Alone {
    DEVICE bool is_shared() const { return false; }
    DEVICE void take() {}
    DEVICE void pass() {}
};

// Warps that share sums pass a token round a ring, and load their next batch while others add.
// All warps of the block make the same calls: `open`, then `take` and `pass` in turn, then `close`.
class Ring {
  public:
    // The block syncs before it first opens a ring.
    DEVICE Ring() {
        __shared__ u64 barriers[32];
        own = u32(__cvta_generic_to_shared(barriers + warp()));
        if (lane() == 0) asm volatile("mbarrier.init.shared.b64 [%0], 32;" ::"r"(own) : "memory");
    }

    // Rings of `warps` neighbours, a power of 2.
    DEVICE void open(u32 warps) {
        const u32 place = warp() & (warps - 1);
        is_first = place == 0;
        next = place == warps - 1 ? own - 8 * place : own + 8;
        if (place == warps - 1) pass();
    }

    DEVICE bool is_shared() const { return next != own; }

    DEVICE void take() {
        if (!is_shared()) return;
        asm volatile(
#if __CUDA_ARCH__ >= 900
            "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra "
            "again; }"
#else
            "{ .reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p bra "
            "again; }"
#endif
            ::"r"(own),
            "r"(parity)
            : "memory");
        parity ^= 1;
    }

    // Every lane arrives, and so releases its own sums.
    DEVICE void pass() const {
        if (is_shared()) {
            asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(next)
                         : "memory");
        }
    }

    DEVICE void close() {
        if (is_first) take();
    }

  private:
    u32 own, next;  // addresses of barriers
    u32 parity = 0;
    bool is_first;
};

// Adds a batch's values to `sums[slots]` in a's order, with no atomics: products that may share a
// slot take turns. A slot of NONE is skipped.
template <class V, u32 STEPS, class Token>
DEVICE void add_in_order(V* sums, const u32 (&slots)[STEPS], const Batch<V, STEPS>& batch,
                         Token& token) {
    const u32 segments = batch.bounds[STEPS] - batch.bounds[0] + 1;
    // A turn is a segment or, where those are short, the n-th product of a step for each slot.
    // Matching slots costs more but saves turns, which other warps may be waiting for.
    const bool by_segment = segments <= (token.is_shared() ? 6 : 4 * STEPS);
    u32 turns[STEPS], last_turns[STEPS];
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
        turns[step] = slots[step] == NONE ? NONE : batch.segments[step];
        last_turns[step] = batch.bounds[step + 1];
    }
    if (!by_segment) {
#pragma unroll
        for (u32 step = 0; step < STEPS; step++) {
            const u32 turn = __popc(__match_any_sync(ALL_LANES, slots[step]) & lanes_below());
            turns[step] = slots[step] == NONE ? NONE : turn;
            last_turns[step] = __reduce_max_sync(ALL_LANES, slots[step] == NONE ? 0 : turn);
        }
    }
    token.take();
    if (segments <= STEPS - 1) {
        // Segments span steps, whose loads can then overlap.
#pragma unroll 1
        for (u32 turn = batch.bounds[0]; turn <= batch.bounds[STEPS]; turn++) {
            V before[STEPS];
#pragma unroll
            for (u32 step = 0; step < STEPS; step++) {
                before[step] = turns[step] == turn ? sums[slots[step]] : V(Semiring::zero);
            }
#pragma unroll
            for (u32 step = 0; step < STEPS; step++) {
                const V sum = Semiring::add(before[step], batch.values[step]);
                if (turns[step] == turn) sums[slots[step]] = sum;
            }
            __syncwarp();
        }
    } else {
#pragma unroll
        for (u32 step = 0; step < STEPS; step++) {
            u32 turn = by_segment ? batch.bounds[step] : 0;
#pragma unroll 1
            do {
                if (turns[step] == turn)
                    sums[slots[step]] = Semiring::add(sums[slots[step]], batch.values[step]);
                __syncwarp();
            } while (turn++ != last_turns[step]);
        }
    }
    token.pass();
}

}  // namespace spgemm
