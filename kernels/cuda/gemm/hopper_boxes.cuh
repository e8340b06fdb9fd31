// The epilogue for aligned 16-bit outputs: in registers, with the copy engine moving all the data.
//
// A warpgroup finishes its tile in chunks of four boxes, each 64 features by 16 tokens. Its mover,
// a thread of another warp, loads the addend's boxes into a ring of buffers. The warpgroup replaces
// them by results, transposing on the way in and out, and the mover stores those.
#pragma once

#include "gemm/hopper_pipeline.cuh"

// Where a warpgroup's part of a tile starts.
struct Corner {
    int batch, token, feature;
    // The tokens that exist from here on. None, if the features do not.
    int tokens;
};

template <class T, int SLABS, int TOKENS>
class Boxes {
  public:
    // For rows `l/4` and `l/4 + 8` of each slab, as fetched.
    using Biases = uint32_t[SLABS][2];
    using Sums = f32[SLABS][TOKENS / 2];

    DEVICE Boxes(const HopperProblem& hopper, uint32_t buffers, uint32_t barriers)
        : hopper(hopper), problem(hopper.problem), epilogue(problem.epilogue), buffers(buffers),
          barriers(barriers) {}

    // For both warpgroups' rings, before the pipeline's `init`.
    static DEVICE void init(const HopperProblem& hopper, uint32_t barriers) {
        if (threadIdx.x == 96) tma::prefetch_map(hopper.out_map);
        if (threadIdx.x >= 2 * hopper.buffers) return;
        Mbarrier{barriers + 16 * threadIdx.x}.init(1);
        Mbarrier{barriers + 16 * threadIdx.x + 8}.init(128);
    }

    // The mover's side of a tile. The addend is asked for while the product still runs.
    DEVICE void move(Corner corner) {
        const Strided& term = epilogue.c.address ? epilogue.c : epilogue.residual;
        const int chunks = chunks_of(corner);
        // Calls `visit(offset, place)` for each box of a chunk that holds any output.
        const auto each_box = [&](int chunk, int batch, auto visit) {
#pragma unroll
            for (int box = 0; box < 4; box++) {
                const int token = chunk * CHUNK + 16 * (SLABS == 1 ? box : box % 2);
                const int feature = corner.feature + (SLABS == 1 ? 0 : box / 2 * SLAB);
                if (token >= corner.tokens || feature >= problem.n || (box >= 2 && gated()))
                    continue;
                visit(box * BOX_BYTES, int3{feature, corner.token + token, batch});
            }
        };
        const auto each_addend_box = [&](int chunk, auto visit) {
            if (term.address) each_box(chunk, term.batch ? corner.batch : 0, visit);
        };
        Cursor ahead = at;
#pragma unroll 1
        for (int chunk = -hopper.buffers; chunk < chunks; chunk++) {
            if (chunk >= 0) {
                finished(at.slot).wait(at.parity);
                // One fence here orders all of the warpgroup's stores, which the barrier has shown.
                tma::publish_shared();
                each_box(chunk, corner.batch, [&](int offset, int3 box) {
                    tma::store(hopper.out_map, box, place(at.slot) + offset);
                });
                tma::wait_until_stores_have_read();
                at.advance(hopper.buffers);
            }
            const int next = chunk + hopper.buffers;
            if (next >= chunks) continue;
            int bytes = 0;
            each_addend_box(next, [&](int offset, int3 box) {
                tma::load(place(ahead.slot) + offset, hopper.addend_map, box, loaded(ahead.slot));
                bytes += BOX_BYTES;
            });
            loaded(ahead.slot).arrive_expecting(bytes);
            ahead.advance(hopper.buffers);
        }
    }

    DEVICE void fetch_biases(Biases& biases, Corner corner) const {
        each_of<SLABS, 2>([&](int slab, int lower) {
            const bool gating = slab == 1 && gated();
            const Strided& bias = gating ? epilogue.gating_bias : epilogue.bias;
            const int feature = corner.feature + (gating ? 0 : SLAB * slab) +
                                threadIdx.x / 32 % 4 * 16 + 8 * lower + threadIdx.x % 32 / 4;
            biases[slab][lower] =
                bias.address && feature < problem.n ? *bias.at<uint16_t>(0, 0, feature) : 0;
        });
    }

    // The warpgroup's side of a tile.
    DEVICE void finish(const Sums& sums, const Biases& biases, Corner corner) {
        const auto absent = [](auto) {};
        const Widener widen(epilogue.c.address || epilogue.residual.address);
        if (!gated() && !epilogue.c.address) {
            // The common case gets loops with no branch in a chunk's arithmetic, which then all
            // runs in the shadow of the activation's slow unit.
            return Activations<T>::with(epilogue.activation, [&](auto function) INLINED {
                each_chunk(sums, biases, corner, [&](auto& values, uint32_t address) INLINED {
                    finish_values<T>(epilogue, values, absent, absent, addend<2>(address, widen),
                                     function);
                    store(values, address);
                });
            });
        }
        each_chunk(sums, biases, corner, [&](auto& values, uint32_t address) INLINED {
            if (!gated()) {
                finish_values<T>(epilogue, values, addend<2>(address, widen), absent, absent);
                return store(values, address);
            }
            f32 first[1][16];
            each_of<1, 16>([&](int, int i) { first[0][i] = values[0][i]; });
            const auto gates = [&](auto use) {
                each_of<1, 16>([&](int, int i) { use(0, i, values[1][i]); });
            };
            finish_values<T>(epilogue, first, absent, gates, addend<1>(address, widen));
            store(first, address);
        });
    }

  private:
    static constexpr int CHUNK = 64 / SLABS, BOX_BYTES = BUFFER_BYTES / 4;

    const HopperProblem& hopper;
    const Problem& problem;
    const Epilogue& epilogue;
    uint32_t buffers, barriers;
    Cursor at;

    DEVICE bool gated() const { return SLABS == 2 && problem.gated(); }
    DEVICE Mbarrier loaded(int slot) const { return {barriers + 16 * slot}; }
    DEVICE Mbarrier finished(int slot) const { return {barriers + 16 * slot + 8}; }
    DEVICE uint32_t place(int slot) const { return buffers + slot * BUFFER_BYTES; }

    static DEVICE int chunks_of(Corner corner) {
        return uint32_t(corner.tokens + CHUNK - 1) / CHUNK;
    }

    // Calls `finish(values, address)` with each chunk's scaled sums, two boxes to a row, and this
    // lane's place in its buffer.
    template <class Finish>
    DEVICE void each_chunk(const Sums& sums, const Biases& raw_biases, Corner corner,
                           Finish finish) {
        f32 biases[SLABS][2];
        each_of<SLABS, 2>([&](int i, int j) { biases[i][j] = widen_half<T>(raw_biases[i][j], 0); });
        // This lane's row of the 8 x 8 blocks that cover the warp's features of 16 tokens.
        const int lane = threadIdx.x % 32, piece = threadIdx.x / 32 % 4 * 2 + lane / 8 % 2;
        const uint32_t row = (lane / 16 * 8 + lane % 8) * 128 + (piece ^ lane % 8) * 16;
#pragma unroll 1
        for (int chunk = 0; chunk < chunks_of(corner); chunk++, at.advance(hopper.buffers)) {
            // Even with no addend, the buffer's last store must have left.
            loaded(at.slot).wait(at.parity);
            f32 values[2][16];
            with_constant<0, (TOKENS + CHUNK - 1) / CHUNK>(chunk, [&](auto index) {
                each_of<2, 16>([&](int pair, int i) {
                    const int slab = SLABS == 2 ? pair : 0;
                    const int first = index.value * CHUNK / 2 + (SLABS == 2 ? 0 : 16 * pair);
                    const f32 sum = first + i < TOKENS / 2 ? sums[slab][first + i] : 0;
                    values[pair][i] = scaled<T>(epilogue, sum, biases[slab][i / 2 % 2]);
                });
            });
            finish(values, place(at.slot) + row);
            finished(at.slot).arrive();
        }
    }

    // Gives half of an addend's pair, or with no addend -0, which changes no sum. A permutation
    // makes that choice at no extra cost.
    struct Widener {
        static constexpr bool IS_F16 = std::is_same_v<T, f16>;
        uint32_t bytes[2];

        // The upper bits go unread. They keep the selectors out of uniform registers, from which
        // each use would need a move.
        DEVICE explicit Widener(bool present)
            : bytes{threadIdx.x << 16 |
                        (IS_F16 ? (present ? 0x3210 : 0x5454) : (present ? 0x1044 : 0x5444)),
                    threadIdx.x << 16 | (present ? 0x3244 : 0x5444)} {}

        DEVICE f32 operator()(uint32_t pair, int half) const {
            asm("prmt.b32 %0, %0, 0x8000, %1;" : "+r"(pair) : "r"(bytes[IS_F16 ? 0 : half]));
            return IS_F16 ? widen_half<T>(pair, half) : __uint_as_float(pair);
        }
    };

    // The term for `finish_values`.
    template <int PAIRS>
    static DEVICE auto addend(uint32_t address, Widener widen) {
        return [=](auto use) {
            each_of<2 * PAIRS, 1>([&](int box, int) {
                const uint4 blocks = load_blocks_transposed(address + box * BOX_BYTES);
                const uint32_t pairs[4] = {blocks.x, blocks.y, blocks.z, blocks.w};
                each_of<4, 2>([&](int i, int j) {
                    use(box / 2, box % 2 * 8 + 2 * i + j, widen(pairs[i], j));
                });
            });
        };
    }

    template <int PAIRS>
    static DEVICE void store(const f32 (&values)[PAIRS][16], uint32_t address) {
        each_of<2 * PAIRS, 1>([&](int box, int) {
            const f32* eight = values[box / 2] + box % 2 * 8;
            const auto pair = [&](int i) { return narrow_pair<T>(eight[2 * i], eight[2 * i + 1]); };
            store_blocks_transposed(address + box * BOX_BYTES,
                                    {pair(0), pair(1), pair(2), pair(3)});
        });
    }
};
