// The epilogue for aligned 16-bit outputs: in registers, with the copy engine moving all the data.
//
// A warpgroup finishes its tile in chunks of two boxes, each 64 features by 32 tokens. Its mover, a
// thread of another warp, loads the addend's boxes into a ring of buffers. The warpgroup replaces
// them by results, transposing on the way in and out, and the mover stores those.
#pragma once

#include "gemm/hopper_pipeline.cuh"

// Where a warpgroup's part of a tile starts.
struct Corner {
    int batch, token, feature;
};

template <class T, int SLABS, int TOKENS>
class Boxes {
  public:
    // For rows `l/4` and `l/4 + 8` of each slab, as fetched.
    using Biases = uint32_t[SLABS][2];

    DEVICE Boxes(const HopperProblem& hopper, uint32_t buffers, uint32_t barriers)
        : hopper(hopper), problem(hopper.problem), epilogue(problem.epilogue), buffers(buffers),
          barriers(barriers) {}

    // For both warpgroups' rings, before the pipeline's `init`.
    static DEVICE void init(const HopperProblem& hopper, uint32_t barriers) {
        if (threadIdx.x >= 2 * hopper.buffers) return;
        Mbarrier{barriers + 16 * threadIdx.x}.init(1);
        Mbarrier{barriers + 16 * threadIdx.x + 8}.init(128);
    }

    // The mover's side of a tile. The addend is asked for while the product still runs.
    DEVICE void move(Corner corner) {
        const Strided& addend = epilogue.c.address ? epilogue.c : epilogue.residual;
        const int boxes = gated() ? 1 : 2, chunks = chunks_of(corner);
        const auto box_at = [&](int chunk, int box, int batch) -> int3 {
            const int token = corner.token + chunk * CHUNK;
            if (SLABS == 1) return {corner.feature, token + 32 * box, batch};
            return {corner.feature + SLAB * box, token, batch};
        };
        const int addend_batch = addend.batch ? corner.batch : 0,
                  loads = addend.address ? boxes : 0;
        Cursor ahead = at;
#pragma unroll 1
        for (int chunk = -hopper.buffers; chunk < chunks; chunk++) {
            if (chunk >= 0) {
                finished(at.slot).wait(at.parity);
                for (int box = 0; box < boxes; box++) {
                    tma::store(hopper.out_map, box_at(chunk, box, corner.batch),
                               place(at.slot, box));
                }
                tma::wait_until_stores_have_read();
                at.advance(hopper.buffers);
            }
            const int next = chunk + hopper.buffers;
            if (next >= chunks) continue;
            loaded(ahead.slot).arrive_expecting(loads * BOX_BYTES);
            for (int box = 0; box < loads; box++) {
                tma::load(place(ahead.slot, box), hopper.addend_map,
                          box_at(next, box, addend_batch), loaded(ahead.slot));
            }
            ahead.advance(hopper.buffers);
            if (chunk != -1) continue;
            // What the ring has no room for yet can at least wait in L2.
#pragma unroll 1
            for (int later = next + 1; later < chunks; later++) {
                for (int box = 0; box < loads; box++)
                    tma::prefetch(hopper.addend_map, box_at(later, box, addend_batch));
            }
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
    DEVICE void finish(const f32 (&sums)[SLABS][TOKENS / 2], const Biases& raw_biases,
                       Corner corner) {
        f32 biases[SLABS][2];
        each_of<SLABS, 2>([&](int i, int j) { biases[i][j] = widen_half<T>(raw_biases[i][j], 0); });
        // This lane's row of the 8 x 8 blocks that cover the warp's features of 16 tokens.
        const int lane = threadIdx.x % 32, piece = threadIdx.x / 32 % 4 * 2 + lane / 8 % 2;
        const uint32_t row = (lane / 16 * 8 + lane % 8) * 128 + (piece ^ lane % 8) * 16;
        const int chunks = chunks_of(corner);
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; chunk++, at.advance(hopper.buffers)) {
            f32 values[2][16];
            with_constant<0, TOKENS / CHUNK>(chunk, [&](auto index) {
                each_of<2, 16>([&](int box, int i) {
                    const int slab = SLABS == 2 ? box : 0;
                    const int first = index.value * CHUNK / 2 + (SLABS == 2 ? 0 : 16 * box);
                    values[box][i] =
                        scaled<T>(epilogue, sums[slab][first + i], biases[slab][i / 2 % 2]);
                });
            });
            const uint32_t address = place(at.slot, 0) + row;
            if (gated()) {
                f32 first[1][16];
                each_of<1, 16>([&](int, int i) { first[0][i] = values[0][i]; });
                finish_boxes(first, address, [&](auto use) {
                    each_of<1, 16>([&](int, int i) { use(0, i, values[1][i]); });
                });
            } else {
                finish_boxes(values, address, [](auto) {});
            }
            tma::publish_shared();
            finished(at.slot).arrive();
        }
    }

  private:
    static constexpr int CHUNK = 64 / SLABS, BOX_BYTES = BUFFER_BYTES / 2;

    const HopperProblem& hopper;
    const Problem& problem;
    const Epilogue& epilogue;
    uint32_t buffers, barriers;
    Cursor at;

    DEVICE bool gated() const { return SLABS == 2 && problem.gated(); }
    DEVICE Mbarrier loaded(int slot) const { return {barriers + 16 * slot}; }
    DEVICE Mbarrier finished(int slot) const { return {barriers + 16 * slot + 8}; }
    DEVICE uint32_t place(int slot, int box) const {
        return buffers + slot * BUFFER_BYTES + box * BOX_BYTES;
    }

    DEVICE int chunks_of(Corner corner) const {
        return corner.feature < problem.n
                   ? (min(TOKENS, problem.m - corner.token) + CHUNK - 1) / CHUNK
                   : 0;
    }

    template <int BOXES, class Gates>
    DEVICE void finish_boxes(f32 (&values)[BOXES][16], uint32_t address, Gates gates) const {
        const auto wait = [&] { loaded(at.slot).wait(at.parity); };
        const auto addend = [&](auto use) {
            each_of<BOXES, 2>([&](int box, int half) {
                const uint4 blocks =
                    load_blocks_transposed(address + box * BOX_BYTES + half * 2048);
                const uint32_t pairs[4] = {blocks.x, blocks.y, blocks.z, blocks.w};
                each_of<4, 2>([&](int i, int j) {
                    use(box, 8 * half + 2 * i + j, widen_half<T>(pairs[i], j));
                });
            });
        };
        const auto c = [&](auto use) {
            if (BOXES == 2 && epilogue.c.address) wait(), addend(use);
        };
        finish_values<T>(epilogue, values, c, gates, [&](auto use) {
            // Even with no addend, the buffer's last store must have left.
            wait();
            if (epilogue.residual.address) addend(use);
        });
        each_of<BOXES, 2>([&](int box, int half) {
            const auto pair = [&](int i) {
                return narrow_pair<T>(values[box][8 * half + 2 * i],
                                      values[box][8 * half + 2 * i + 1]);
            };
            store_blocks_transposed(address + box * BOX_BYTES + half * 2048,
                                    {pair(0), pair(1), pair(2), pair(3)});
        });
    }
};
