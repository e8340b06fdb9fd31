// The ring of shared-memory stages that Hopper's kernels run on.
//
// A stage holds one step along K: 128 bytes of each token, then `SLABS` slabs for each of `GROUPS`
// warpgroups. One thread fills stages with the copy engine, and the warpgroups multiply them.
#pragma once

#include "gemm/hopper_formats.cuh"
#include "gemm/staged_output.cuh"

// Shared memory holds the stages, then each of two warpgroups' output buffers, then the barriers.
constexpr int BUFFER_BYTES = 8192;

template <class Format, int GROUPS, int SLABS, int TOKENS>
class Pipeline {
  public:
    using Parameters = typename Format::Parameters;
    using Sums = f32[SLABS][TOKENS / 2];
    static constexpr int X_BYTES = TOKENS * 128;
    static constexpr int STAGE_BYTES = X_BYTES + GROUPS * SLABS * Format::SLAB_BYTES;

    DEVICE Pipeline(const Parameters& hopper, const char* shared)
        : hopper(hopper), stages(hopper.problem.stages), base(shared_address(shared)),
          barriers(base + stages * STAGE_BYTES + 2 * hopper.buffers * BUFFER_BYTES) {}

    DEVICE int stage_bytes() const { return stages * STAGE_BYTES; }
    // The room for barriers after this ring's.
    DEVICE uint32_t spare_barriers() const { return barriers + 16 * stages; }

    // For the block's first warp, before the block synchronises.
    DEVICE void init() const {
        if (threadIdx.x < stages) {
            full(threadIdx.x).init(1);
            empty(threadIdx.x).init(4 * GROUPS * hopper.sharers);
        }
        if (threadIdx.x < 32) Mbarrier::publish();
        if (threadIdx.x == 32)
            tma::prefetch_map(hopper.problem.m < TOKENS ? hopper.x_edge_map : hopper.x_map);
        if (threadIdx.x == 64 && !Format::OWNS_REGISTERS) tma::prefetch_map(hopper.weight_maps[0]);
        if (threadIdx.x == 96 && hopper.boxed) tma::prefetch_map(hopper.out_map);
    }

    // For a whole warp: queues steps `first..end` of a tile. Sharers each fetch half of the tokens
    // for both. An `opening` tile waits for earlier kernels, with its first weights on their way if
    // it may.
    DEVICE void fill(int batch, int token, int panel, int first, int end, int sharer,
                     bool opening) {
        // Values known to be the same in all lanes stay in the registers that the copies read.
        batch = uniform(batch), token = uniform(token), panel = uniform(panel),
        first = uniform(first);
        typename Format::Source sources[GROUPS * SLABS];
#pragma unroll
        for (int i = 0; i < GROUPS * SLABS; i++)
            sources[i] = Format::source(hopper, batch, panel + i / 2, i % 2);
        const bool x_across = X_MAY_CROSS && hopper.x_across;
        const int tokens = min(TOKENS, hopper.problem.m - token);
        int bytes = x_across ? X_BYTES : 128 * tokens;
#pragma unroll
        for (int i = 0; i < GROUPS * SLABS; i++) bytes += Format::bytes(sources[i]);
        const auto load_slabs = [&](int slot, int step, auto... policy) {
#pragma unroll
            for (int i = 0; i < GROUPS * SLABS; i++) {
                if (Format::bytes(sources[i]) == 0) continue;
                Format::load(hopper, base + slot * STAGE_BYTES + X_BYTES + i * Format::SLAB_BYTES,
                             sources[i], step, full(slot), policy...);
            }
        };
        const uint64_t evict_first = tma::evict_first();
        const auto load_weights = [&](int slot, int step) {
            full(slot).arrive_expecting(bytes);
            if (hopper.weights_once) load_slabs(slot, step, evict_first);
            else load_slabs(slot, step);
        };
        const int x_batch = hopper.problem.x.batch ? batch : 0;
        const int share = hopper.sharers == 1 ? TOKENS : TOKENS / 2, left = tokens - sharer * share;
        const TensorMap& x_map = left < share && !x_across ? hopper.x_edge_map : hopper.x_map;
        const auto load_x = [&](int step) {
            const auto load = [&](int offset, int3 corner) {
                const uint32_t to = base + at.slot * STAGE_BYTES + offset;
                if (hopper.sharers == 1) tma::load(to, x_map, corner, full(at.slot));
                else tma::load_to_pair(to, x_map, corner, full(at.slot));
            };
            const int column = Format::x_column(step);
            if (x_across) {
#pragma unroll
                for (int box = 0; box < TOKENS / 64; box++) {
                    load(box * 8192 + sharer * 4096,
                         {token + box * 64, column + sharer * 32, x_batch});
                }
            } else if (left > 0) {
                load(sharer * X_BYTES / 2, {column, token + sharer * TOKENS / 2, x_batch});
            }
        };

        int step = first;
        if (opening) {
            const int early = Format::SETTLED ? min(end - first, stages) : 0;
#pragma unroll 1
            for (int slot = 0; slot < early; slot++) {
                if (elect_one()) load_weights(slot, first + slot);
            }
            hopper.begin();
#pragma unroll 1
            for (; step < first + early; step++, at.advance(stages)) {
                if (elect_one()) load_x(step);
            }
        }
#pragma unroll 1
        for (; step < end; step++, at.advance(stages)) {
            empty(at.slot).wait(at.parity ^ 1);
            if (elect_one()) load_weights(at.slot, step), load_x(step);
        }
    }

    // Waits until every stage is released, so that no sharer signals a block that has left.
    DEVICE void drain() {
        for (int i = 0; i < stages; i++, at.advance(stages)) {
            empty(at.slot).wait(at.parity ^ 1);
        }
    }

    // Passes over steps that another warpgroup takes.
    DEVICE void skip(int steps) {
        const uint32_t position = at.slot + steps;
        at = {int(position % stages), at.parity ^ (position / stages & 1)};
    }

    // Sets `sums` to the product of the next `steps` stages, at least one. `issued` runs as soon as
    // the tensor cores have been handed the last of it.
    template <class Issued>
    DEVICE void multiply(Sums& sums, int group, int panel, int steps, Issued issued) {
        const auto with_x = [&]<bool X_ACROSS>() {
            if (Format::MAY_CROSS && hopper.weights_across) {
                return issue<Format::MAY_CROSS, X_ACROSS>(sums, group, panel, steps, issued);
            }
            issue<false, X_ACROSS>(sums, group, panel, steps, issued);
        };
        if (X_MAY_CROSS && hopper.x_across) with_x.template operator()<X_MAY_CROSS>();
        else with_x.template operator()<false>();
    }

  private:
    static constexpr bool X_MAY_CROSS = Format::MAY_CROSS && TOKENS % 64 == 0;

    const Parameters& hopper;
    int stages;
    uint32_t base, barriers;
    Cursor at;

    DEVICE Mbarrier full(int slot) const { return {barriers + 16 * slot}; }
    DEVICE Mbarrier empty(int slot) const { return {barriers + 16 * slot + 8}; }

    // One slab is always in flight while the next is issued.
    template <bool WEIGHTS_ACROSS, bool X_ACROSS, class Issued>
    DEVICE void issue(Sums& sums, int group, int panel, int steps, Issued issued) {
        // Each warp's first lanes tell the blocks that fill a stage when it is spent.
        const int thread = opaque(threadIdx.x % 128), lane = thread % 32;
        const uint32_t first_empty =
            cluster::address_in(hopper.sharers == 1 ? cluster::rank() : lane % 2, empty(0).address);
        int previous = 0, step = 0;
        const auto release = [&](bool spent) {
            // The other lanes have read from the stage too.
            if (Format::OWNS_REGISTERS) __syncwarp();
            cluster::arrive_at(first_empty + 16 * previous, spent && lane < hopper.sharers);
        };
        wgmma::pin(sums);
#pragma unroll 1
        do {
            const int x = at.slot * STAGE_BYTES;
            full(at.slot).wait(at.parity);
            const auto slab = [&](int i) {
                return x + X_BYTES + (group * SLABS + i) * Format::SLAB_BYTES;
            };
            uint32_t fetched[SLABS];
#pragma unroll
            for (int i = 0; i < SLABS; i++) fetched[i] = Format::fetch(base + slab(i), thread);
            if (Format::OWNS_REGISTERS) wgmma::wait<SLABS - 1>();
#pragma unroll
            for (int i = 0; i < SLABS; i++) {
                Format::template issue<WEIGHTS_ACROSS, X_ACROSS>(
                    hopper, sums[i], i, {base, slab(i), x, step > 0, fetched[i], panel});
                wgmma::commit();
                if (i > 0) continue;
                wgmma::wait<1>();
                release(step > 0);
            }
            previous = at.slot;
            at.advance(stages);
        } while (++step < steps);
        issued();
        wgmma::wait<0>();
        wgmma::pin(sums);
        release(true);
    }
};

// Stages tokens `FIRST..FIRST + COUNT` of a warpgroup's panel.
template <class Format, int FIRST, int COUNT, int SUMS>
DEVICE void stage_tokens(f32* staged, const f32 (&sums)[2][SUMS]) {
    each_of<2, COUNT / 8>([&](int half, int octet) {
        f32* corner =
            staged + 8 * octet * STAGED_PITCH + Format::first_row(half, threadIdx.x / 32 % 4);
        stage_fragment<Format::SPREAD>(corner, &sums[half][FIRST / 2 + 4 * octet]);
    });
}

// Calls `use` with `index` as a type. Registers cannot be indexed at run time, so this bisects.
template <int FIRST, int END, class Use>
DEVICE void with_constant(int index, Use use) {
    if constexpr (END - FIRST == 1) {
        use(std::integral_constant<int, FIRST>{});
        // A mark of its own keeps the compiler from merging the branches through copies.
        asm volatile("// case %0" ::"n"(FIRST) : "memory");
    } else if (index < (FIRST + END) / 2) {
        with_constant<FIRST, (FIRST + END) / 2>(index, use);
    } else {
        with_constant<(FIRST + END) / 2, END>(index, use);
    }
}
