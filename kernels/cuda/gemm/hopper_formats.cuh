// The forms in which Hopper's pipeline takes weights: how a slab reaches shared memory, and how a
// warpgroup multiplies it by one step's tokens.
#pragma once

#include "gemm/problem.cuh"
#include "ptx/copy.cuh"
#include "ptx/pairs.cuh"
#include "ptx/wgmma.cuh"

struct HopperProblem {
    TensorMap x_map, weight_maps[2], out_map, addend_map;
    // With shorter boxes, for the last rows: the copy engine is slow at rows that do not exist.
    TensorMap x_edge_map, weight_edge_maps[2];
    Problem problem;
    // Steps along K, and a tile's tokens: a multiple of 16.
    int steps, tokens;
    int stage_bytes;
    // 2 if a pair of blocks shares an operand, else 1; and whether that is the weights or x.
    int sharers, shares_weights;
    // Whether memory runs across K, along tokens or features.
    int x_across, weights_across;
    // Chunks of output that each warpgroup has room for.
    int buffers;
    // Whether the kernel before this one is another part of the same product, and may run beside
    // it.
    int independent;
    // Whether no other block reads the same weights.
    int weights_once;
    // Steps of weights that a cluster asks L2 for while the kernel before it ends.
    int lead;
    // Whether a cluster lets the next kernel in at its start, and not after its last load.
    int admits_early;

    DEVICE void begin() const {
        if (!independent) asm volatile("griddepcontrol.wait;" ::: "memory");
    }
    // After `begin`. The next kernel starts once a thread of every block has come here.
    DEVICE void admit_next() const {
        asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
    }
    // A kernel ends only after those before it, since the next one waits for it alone.
    DEVICE void end() const {
        if (independent) wait_for_earlier_kernels();
    }
};

struct ShiftedProblem : HopperProblem {
    TensorMap row_class_maps[8];
};

// One step's operands, as offsets from the start of shared memory.
struct Step {
    uint32_t base;
    int slab, x;
    // Whether to add to the sums.
    bool keep;
    // What `Format::fetch` gave for the slab.
    uint32_t fetched;
    int panel;
    // A register that the slab's product may read while it is in flight.
    uint32_t* held;
};

template <class T>
struct Dense {
    using Operand = T;
    using Output = T;
    using Parameters = HopperProblem;
    static constexpr int SLAB_BYTES = SLAB * 128, STEP = 128 / sizeof(T);
    // Whether the weights, and x, may run across K.
    static constexpr bool MAY_CROSS = sizeof(T) == 2, X_MAY_CROSS = MAY_CROSS;
    // Whether a product in flight reads registers besides its sums.
    static constexpr bool OWNS_REGISTERS = false;
    // Whether the weights are complete before the kernel starts, however early that is.
    static constexpr bool SETTLED = false;
    // Whether three stages make a step, as `Parts` has it.
    static constexpr bool IN_PARTS = false;
    // A warp's rows of a slab start at `first_row` of the panel and lie `SPREAD` apart.
    static constexpr int SPREAD = 1;

    static DEVICE int first_row(int half, int warp) { return SLAB * half + 16 * warp; }
    static DEVICE int x_column(int step) { return step * STEP; }

    // Where a slab comes from. It is worked out once per tile: the loop over steps is a serial
    // chain, and every instruction in it delays the loads.
    struct Source {
        const TensorMap* map;
        int row, batch, bytes;
    };

    static DEVICE Source source(const HopperProblem& hopper, int batch, int panel, int half) {
        const Problem& problem = hopper.problem;
        const int index = problem.source_of(half);
        const int row = problem.slab_of(panel, half) * SLAB, left = max(problem.n - row, 0);
        const bool edge = left < SLAB && !(MAY_CROSS && hopper.weights_across);
        return {edge ? &hopper.weight_edge_maps[index] : &hopper.weight_maps[index], row,
                problem.weights[index].batch ? batch : 0,
                edge || left == 0 ? 128 * left : SLAB_BYTES};
    }

    static DEVICE int bytes(Source from) { return from.bytes; }

    static DEVICE void load(const HopperProblem& hopper, uint32_t to, Source from, int step,
                            Mbarrier landed, auto... manner) {
        const bool across = MAY_CROSS && hopper.weights_across;
        tma::load(to, *from.map,
                  {across ? from.row : step * STEP, across ? step * STEP : from.row, from.batch},
                  landed, manner...);
    }

    // Reads ahead from a slab in shared memory, for thread `thread` of the warpgroup.
    static DEVICE uint32_t fetch(uint32_t, int) { return 0; }

    template <int WIDTH, bool WEIGHTS_ACROSS, bool X_ACROSS>
    static DEVICE void issue(const HopperProblem&, f32* sums, int, Step step) {
        // Descriptors count 16 bytes: a quarter step is 32 bytes along a row, or 16 rows.
        constexpr int A_STRIDE = WEIGHTS_ACROSS ? 128 : 2, B_STRIDE = X_ACROSS ? 128 : 2;
        const uint64_t a = wgmma::descriptor<128>(step.base, step.slab);
        const uint64_t b = wgmma::descriptor<128>(step.base, step.x);
        wgmma::fence();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            wgmma::Shape<WIDTH>::template multiply<T, wgmma::DENSE, WEIGHTS_ACROSS, X_ACROSS>(
                sums, a + i * A_STRIDE, b + i * B_STRIDE, {}, step.keep || i > 0);
        }
    }
};

template <class T>
struct Sparse : Dense<T> {
    static constexpr int SLAB_BYTES = Packed24<T>::BLOCK_BYTES;
    static constexpr bool MAY_CROSS = false, OWNS_REGISTERS = true, SETTLED = true;

    using Source = const char*;

    static DEVICE int bytes(Source) { return SLAB_BYTES; }

    static DEVICE Source source(const HopperProblem& hopper, int, int panel, int half) {
        return hopper.problem.packed_block<T>(panel, half, 0);
    }

    static DEVICE void load(const HopperProblem&, uint32_t to, Source from, int step,
                            Mbarrier landed, auto... manner) {
        tma::load(to, from + int64_t{step} * SLAB_BYTES, SLAB_BYTES, landed, manner...);
    }

    static DEVICE uint32_t fetch(uint32_t slab, int thread) {
        return load_shared(slab + Packed24<T>::VALUE_BYTES + 4 * thread);
    }

    template <int WIDTH, bool, bool X_ACROSS>
    static DEVICE void issue(const HopperProblem& hopper, f32* sums, int, Step step) {
        using Shape = wgmma::Shape<WIDTH>;
        // A real instruction, so that the fetch does not land in a register that is still in use.
        // Unless it also reads the old value, ptxas keeps one register per loop for the whole
        // kernel.
        asm volatile("prmt.b32 %0, %1, %0, %2;"
                     : "+r"(*step.held)
                     : "r"(step.fetched), "r"(hopper.problem.splits > 0 ? 0x3210 : 0));
        const uint4 metadata = {*step.held};
        const uint64_t a = wgmma::descriptor<64>(step.base, step.slab);
        const uint64_t b = wgmma::descriptor<128>(step.base, step.x);
        wgmma::fence();
        Shape::template multiply<T, wgmma::SPARSE, 0, X_ACROSS>(sums, a, b, metadata, step.keep);
        Shape::template multiply<T, wgmma::SPARSE, 1, X_ACROSS>(
            sums, a + 2, b + (X_ACROSS ? 256 : 4), metadata, true);
    }
};

// Dense rows that start at any element. Rows eight apart have the same alignment, so each of those
// eight classes has a map, which starts up to seven elements early. A warp takes one class's 16
// rows of the panel and shifts them into place on their way to registers.
template <class T>
struct Shifted : Dense<T> {
    using Parameters = ShiftedProblem;
    static constexpr int ROW_BYTES = 144, CLASS_BYTES = 16 * ROW_BYTES,
                         SLAB_BYTES = 4 * CLASS_BYTES;
    static constexpr bool MAY_CROSS = false, X_MAY_CROSS = false, OWNS_REGISTERS = true;
    static constexpr int SPREAD = 8;

    static DEVICE int first_row(int half, int warp) { return 4 * half + warp; }

    using Source = typename Dense<T>::Source;

    // The last panel's boxes start this many rows early, so that they do not overhang.
    static DEVICE int rows_early(const Problem& problem, int panel) {
        return min(max(16 * (panel + 1) - (problem.n + 7) / 8, 0), 16 * panel);
    }

    static DEVICE Source source(const ShiftedProblem& hopper, int batch, int panel, int half) {
        return {&hopper.row_class_maps[4 * half], panel * 16 - rows_early(hopper.problem, panel),
                hopper.problem.weights[0].batch ? batch : 0, SLAB_BYTES};
    }

    static DEVICE void load(const HopperProblem&, uint32_t to, Source from, int step,
                            Mbarrier landed, auto... manner) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            tma::load(to + i * CLASS_BYTES, from.map[i], {step * 64, from.row, from.batch}, landed,
                      manner...);
    }

    template <int WIDTH, bool, bool>
    static DEVICE void issue(const HopperProblem& hopper, f32* sums, int half, Step step) {
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
        const Strided& weights = hopper.problem.weights[0];
        const int early =
            uint32_t(size_t(weights.address) + 2 * weights.row * first_row(half, warp)) % 16;
        const uint32_t first =
            step.base + step.slab + warp * CLASS_BYTES + lane % 4 * 4 + early / 4 * 4;
        const uint32_t upper = lane / 4 + rows_early(hopper.problem, step.panel);
        const auto pair = [&](int row, int column) {
            const uint32_t at = first + (upper + row) % 16 * ROW_BYTES + 2 * column;
            return __funnelshift_r(load_shared(at), load_shared(at + 4), early % 4 * 8);
        };
        uint4 a[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            a[i] = {pair(0, 16 * i), pair(8, 16 * i), pair(0, 16 * i + 8), pair(8, 16 * i + 8)};
            asm volatile("" : "+r"(a[i].x), "+r"(a[i].y), "+r"(a[i].z), "+r"(a[i].w));
        }
        const uint64_t b = wgmma::descriptor<128>(step.base, step.x);
        wgmma::fence();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            wgmma::Shape<WIDTH>::template multiply<T, wgmma::FROM_REGISTERS, 0, false>(
                sums, 0, b + 2 * i, a[i], step.keep || i > 0);
        }
    }
};

// f32 as three bf16 parts, stored side by side for each 64 columns. A stage holds one part of both
// operands, in the order in which `Pipeline::multiply_parts` is done with them.
struct Parts : Dense<bf16> {
    using Output = f32;
    static constexpr bool MAY_CROSS = false, X_MAY_CROSS = false, IN_PARTS = true;

    static DEVICE int x_column(uint32_t stage) { return (stage / 3 * 3 + (stage + 2) % 3) * STEP; }

    static DEVICE void load(const HopperProblem&, uint32_t to, Source from, int stage,
                            Mbarrier landed, auto... manner) {
        tma::load(to, *from.map, {x_column(stage), from.row, from.batch}, landed, manner...);
    }
};
