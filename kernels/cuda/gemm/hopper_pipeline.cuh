// The ring of shared-memory stages that Hopper's kernels run on.
//
// A stage holds one step along K: 128 bytes of each token, then the slabs of each panel. One thread
// fills stages with the copy engine, and warpgroups multiply them, each a panel by all the tokens.
#pragma once

#include "gemm/epilogue.cuh"
#include "ptx/wgmma.cuh"

struct HopperProblem {
    TensorMap x_map, weight_maps[2];
    Problem problem;
    int stages;
    // Steps along K.
    int steps;
    // 2 if a cluster of two blocks shares its tokens, else 1.
    int sharers;
    // Whether memory runs across K, along tokens or features.
    int x_across, weights_across;
    // Steps of weights that L2 may fetch while the kernel before this one still runs.
    int early_steps;
};

template <class T>
struct Dense {
    using Operand = T;
    using Output = T;
    static constexpr bool SPARSE = false, SPLIT = false;
    static constexpr int SLAB_BYTES = SLAB * 128, STEP = 128 / sizeof(T);

    static DEVICE int x_column(int step) { return step * STEP; }
    static DEVICE int weight_column(int step) { return step * STEP; }
};

template <class T>
struct Sparse : Dense<T> {
    static constexpr bool SPARSE = true;
    static constexpr int SLAB_BYTES = Packed24<T>::BLOCK_BYTES;
};

// f32 as three bf16 parts, stored side by side for each 64 columns. Six steps multiply the pairs of
// parts that matter, smallest first.
struct SplitF32 : Dense<bf16> {
    using Output = f32;
    static constexpr bool SPLIT = true;

    static DEVICE int column(int step, uint32_t parts) {
        return (step / 6 * 3 + (parts >> step % 6 * 4 & 3)) * STEP;
    }
    static DEVICE int x_column(int step) { return column(step, 0x001102); }
    static DEVICE int weight_column(int step) { return column(step, 0x010120); }
};

template <class Format, int PANELS, int TOKENS>
class Pipeline {
  public:
    using Sums = f32[2][TOKENS / 2];
    static constexpr int X_BYTES = TOKENS * 128;
    static constexpr int STAGE_BYTES = X_BYTES + PANELS * 2 * Format::SLAB_BYTES;
    // Two barriers for each of at most 32 stages follow the stages.
    static constexpr int BARRIER_BYTES = 512;

    DEVICE Pipeline(const HopperProblem& hopper, const char* shared)
        : hopper(hopper), base(shared_address(shared)) {}

    DEVICE int bytes() const { return hopper.stages * STAGE_BYTES + BARRIER_BYTES; }

    // For the block's first warp, before the block synchronises.
    DEVICE void init() const {
        if (threadIdx.x < hopper.stages) {
            full(threadIdx.x).init(1);
            empty(threadIdx.x).init(4 * PANELS * hopper.sharers);
            Mbarrier::publish();
        }
        if (threadIdx.x == 0) tma::prefetch_map(hopper.x_map);
    }

    // Safe before earlier kernels end, since L2 stays coherent with their stores.
    DEVICE void prefetch_weights(int batch, int panel, int first, int end) const {
        for (int step = first; step < min(end, first + hopper.early_steps); step++) {
            each_slab(batch, panel, step, [](int, auto&&... source) { tma::prefetch(source...); });
        }
    }

    // Queues steps `first..end` of a tile. Sharers each fetch half of the tokens for both.
    DEVICE void fill(int batch, int token, int panel, int first, int end, int sharer) {
        const int x_batch = hopper.problem.x.batch ? batch : 0;
        for (int step = first; step < end; step++, advance()) {
            empty(stage).wait(parity ^ 1);
            const Mbarrier landed = full(stage);
            const uint32_t to = base + stage * STAGE_BYTES;
            landed.arrive_expecting(STAGE_BYTES);
            each_slab(batch, panel, step, [&](int slab, auto&&... source) {
                tma::load(to + X_BYTES + slab * Format::SLAB_BYTES, source..., landed);
            });
            const auto load_x = [&](int offset, int3 at) {
                if (hopper.sharers == 1) tma::load(to + offset, hopper.x_map, at, landed);
                else tma::load_to_pair(to + offset, hopper.x_map, at, landed);
            };
            const int column = Format::x_column(step);
            if (X_MAY_CROSS && hopper.x_across) {
#pragma unroll
                for (int box = 0; box < TOKENS / 64; box++) {
                    load_x(box * 8192 + sharer * 4096,
                           {token + box * 64, column + sharer * 32, x_batch});
                }
            } else {
                load_x(sharer * X_BYTES / 2, {column, token + sharer * TOKENS / 2, x_batch});
            }
        }
    }

    // Waits until every stage is released, so that no sharer signals a block that has left.
    DEVICE void drain() {
        for (int i = 0; i < hopper.stages; i++, advance()) empty(stage).wait(parity ^ 1);
    }

    // Passes over steps that another warpgroup takes.
    DEVICE void skip(int steps) {
        const uint32_t position = stage + steps;
        parity ^= position / hopper.stages & 1;
        stage = position % hopper.stages;
    }

    // Sets `sums` to the product of the next `steps` stages, at least one. `issued` runs as soon as
    // the tensor cores have been handed the last of it.
    template <class Issued>
    DEVICE void multiply(Sums& sums, int panel, int steps, Issued issued) {
        const auto with_x = [&]<bool X_ACROSS>() {
            if (WEIGHTS_MAY_CROSS && hopper.weights_across) {
                return issue<WEIGHTS_MAY_CROSS, X_ACROSS>(sums, panel, steps, issued);
            }
            issue<false, X_ACROSS>(sums, panel, steps, issued);
        };
        if (X_MAY_CROSS && hopper.x_across) with_x.template operator()<X_MAY_CROSS>();
        else with_x.template operator()<false>();
    }

  private:
    using Operand = typename Format::Operand;
    static constexpr bool WEIGHTS_MAY_CROSS = !Format::SPARSE && sizeof(typename Format::Output) == 2;
    static constexpr bool X_MAY_CROSS = WEIGHTS_MAY_CROSS && TOKENS % 64 == 0;

    const HopperProblem& hopper;
    uint32_t base;
    int stage = 0;
    uint32_t parity = 0;

    DEVICE Mbarrier full(int at) const { return {base + hopper.stages * STAGE_BYTES + 16 * at}; }
    DEVICE Mbarrier empty(int at) const { return {full(at).address + 8}; }

    DEVICE void advance() {
        if (++stage == hopper.stages) stage = 0, parity ^= 1;
    }

    // Calls `copy(slab in the stage, source...)` for each slab of a step.
    template <class Copy>
    DEVICE void each_slab(int batch, int panel, int step, Copy copy) const {
        const Problem& problem = hopper.problem;
#pragma unroll
        for (int i = 0; i < 2 * PANELS; i++) {
            if constexpr (Format::SPARSE) {
                copy(i, problem.packed_block<Operand>(panel + i / 2, i % 2, step), int{Format::SLAB_BYTES});
            } else {
                const int source = problem.source_of(i % 2), slab = problem.slab_of(panel + i / 2, i % 2);
                int3 at = {Format::weight_column(step), slab * SLAB,
                           problem.weights[source].batch ? batch : 0};
                if (hopper.weights_across) at = {at.y, at.x, at.z};
                copy(i, hopper.weight_maps[source], at);
            }
        }
    }

    template <bool WEIGHTS_ACROSS, bool X_ACROSS>
    DEVICE void issue_slab(f32 (&sums)[TOKENS / 2], int slab, int x, bool keep) const {
        using Shape = wgmma::Shape<TOKENS>;
        const uint64_t b = wgmma::descriptor<128>(base, x);
        if constexpr (Format::SPARSE) {
            uint32_t metadata;
            asm volatile("ld.shared.b32 %0, [%1];"
                         : "=r"(metadata)
                         : "r"(base + slab + Packed24<Operand>::VALUE_BYTES + threadIdx.x % 128 * 4));
            const uint64_t a = wgmma::descriptor<64>(base, slab);
            wgmma::fence();
            Shape::template multiply<Operand, true, 0, false, false>(sums, a, b, metadata, keep);
            Shape::template multiply<Operand, true, 1, false, false>(sums, a + 2, b + 4, metadata, true);
        } else {
            // Descriptors count 16 bytes: a quarter step is 32 bytes along a row, or 16 rows.
            constexpr int A_STRIDE = WEIGHTS_ACROSS ? 128 : 2, B_STRIDE = X_ACROSS ? 128 : 2;
            const uint64_t a = wgmma::descriptor<128>(base, slab);
            wgmma::fence();
#pragma unroll
            for (int i = 0; i < 4; i++) {
                Shape::template multiply<Operand, false, 0, WEIGHTS_ACROSS, X_ACROSS>(
                    sums, a + i * A_STRIDE, b + i * B_STRIDE, 0, keep || i > 0);
            }
        }
        wgmma::commit();
    }

    // One slab is always in flight while the other is issued.
    template <bool WEIGHTS_ACROSS, bool X_ACROSS, class Issued>
    DEVICE void issue(Sums& sums, int panel, int steps, Issued issued) {
        // Each warp's first lanes tell the blocks that fill a stage when it is spent.
        const int lane = threadIdx.x % 32;
        const uint32_t first_empty = cluster::address_in(
            hopper.sharers == 1 ? cluster::rank() : lane % 2, empty(0).address);
        int previous = 0, step = 0;
        const auto release = [&](bool spent) {
            cluster::arrive_at(first_empty + 16 * previous, spent && lane < hopper.sharers);
        };
        wgmma::pin(sums[0]);
        wgmma::pin(sums[1]);
#pragma unroll 1
        do {
            const int x = stage * STAGE_BYTES, slab = x + X_BYTES + panel * 2 * Format::SLAB_BYTES;
            full(stage).wait(parity);
            // A product in flight owns its metadata register.
            if (Format::SPARSE) wgmma::wait<1>();
            issue_slab<WEIGHTS_ACROSS, X_ACROSS>(sums[0], slab, x, step > 0);
            wgmma::wait<1>();
            release(step > 0);
            issue_slab<WEIGHTS_ACROSS, X_ACROSS>(sums[1], slab + Format::SLAB_BYTES, x, step > 0);
            previous = stage;
            advance();
        } while (++step < steps);
        issued();
        wgmma::wait<0>();
        wgmma::pin(sums[0]);
        wgmma::pin(sums[1]);
        release(true);
    }
};

// Stages tokens `FIRST..FIRST + COUNT` of a warpgroup's panel.
template <int FIRST, int COUNT, int SUMS>
DEVICE void stage_tokens(f32* staged, const f32 (&sums)[2][SUMS]) {
    f32* features = staged + threadIdx.x % 128 / 32 * 16;
#pragma unroll
    for (int token = 0; token < COUNT; token += 8) {
        stage_fragment(features + token * STAGED_PITCH, &sums[0][(FIRST + token) / 2]);
        stage_fragment(features + token * STAGED_PITCH + SLAB, &sums[1][(FIRST + token) / 2]);
    }
}
