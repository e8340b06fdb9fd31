// The ring of shared-memory stages that Hopper's kernels run on.
//
// A stage holds one step along K: `SLABS` slabs for each of `GROUPS` warpgroups, then 128 bytes of
// each token. One thread fills stages with the copy engine, and the warpgroups multiply them. A
// kernel has registers for `TOKENS` tokens, and a loop for each narrower tile in steps of 16.
#pragma once

#include "gemm/hopper_formats.cuh"
#include "gemm/staged_output.cuh"

// For lambdas so long that the compiler would call them, which would put the sums in memory.
#define INLINED __attribute__((always_inline))

// Shared memory holds the stages, then each of two warpgroups' output buffers, then the barriers.
constexpr int BUFFER_BYTES = 8192;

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

template <class Format, int GROUPS, int SLABS, int TOKENS>
class Pipeline {
  public:
    using Parameters = typename Format::Parameters;
    using Sums = f32[SLABS][TOKENS / 2];
    static constexpr int WEIGHT_BYTES = GROUPS * SLABS * Format::SLAB_BYTES;

    DEVICE Pipeline(const Parameters& hopper, const char* shared)
        : hopper(hopper), stages(hopper.problem.stages), base(shared_address(shared)),
          barriers(base + ring_bytes() + 2 * hopper.buffers * BUFFER_BYTES) {}

    DEVICE int ring_bytes() const { return stages * hopper.stage_bytes; }
    // The room for barriers after this ring's.
    DEVICE uint32_t spare_barriers() const { return barriers + 16 * stages; }

    // For the block's first warp, before the block synchronises.
    DEVICE void init() const {
        if (threadIdx.x < stages) {
            full(threadIdx.x).init(1);
            empty(threadIdx.x).init(4 * ARRIVALS * GROUPS * hopper.sharers);
        }
        if (threadIdx.x < 32) Mbarrier::publish();
        if (threadIdx.x == 32)
            tma::prefetch_map(hopper.problem.m < hopper.tokens ? hopper.x_edge_map : hopper.x_map);
        if (threadIdx.x == 64 && !Format::OWNS_REGISTERS) tma::prefetch_map(hopper.weight_maps[0]);
    }

    // For a whole warp: queues steps `first..end` of a tile. Sharers each fetch half of an operand
    // for both. An `opening` tile waits for earlier kernels, with its first weights on their way if
    // it may.
    DEVICE void fill(Tile tile, int panel, int first, int end, int sharer, bool opening) {
        // Values known to be the same in all lanes stay in the registers that the copies read.
        const int batch = uniform(tile.batch), token = uniform(tile.token_tile * hopper.tokens);
        panel = uniform(panel), first = uniform(first);
        // Sharers of weights each fetch one slab of a panel for both: their first.
        const int flip = hopper.shares_weights ? sharer : 0;
        const bool shares_x = hopper.sharers > 1 && !hopper.shares_weights;
        typename Format::Source sources[GROUPS * SLABS];
#pragma unroll
        for (int i = 0; i < GROUPS * SLABS; i++)
            sources[i] = Format::source(hopper, batch, panel + i / 2, i % 2 ^ flip);
        const bool x_across = X_MAY_CROSS && hopper.x_across;
        const int tokens = max(min(hopper.tokens, hopper.problem.m - token), 0);
        int bytes = 128 * (x_across ? (tokens + 63) & ~63 : tokens);
#pragma unroll
        for (int i = 0; i < GROUPS * SLABS; i++) bytes += Format::bytes(sources[i]);
        const auto load_slabs = [&](int slot, int step, int gap, auto... manner) {
#pragma unroll
            for (int i = 0; i < GROUPS * SLABS; i += gap) {
                if (Format::bytes(sources[i]) == 0) continue;
                const int place = slot * hopper.stage_bytes + (i ^ flip) * Format::SLAB_BYTES;
                Format::load(hopper, base + place, sources[i], step, full(slot), manner...);
            }
        };
        const uint64_t evict_first = tma::evict_first();
        const auto load_weights = [&](int slot, int step) {
            full(slot).arrive_expecting(bytes);
            if (hopper.shares_weights) load_slabs(slot, step, 2, tma::ToPair{});
            else if (hopper.weights_once) load_slabs(slot, step, 1, evict_first);
            else load_slabs(slot, step, 1);
        };
        const int x_batch = hopper.problem.x.batch ? batch : 0;
        const int share = hopper.tokens >> shares_x, x_sharer = shares_x ? sharer : 0;
        const int left = tokens - x_sharer * share;
        const TensorMap& x_map = left < share && !x_across ? hopper.x_edge_map : hopper.x_map;
        const auto load_x = [&](int step) {
            const auto load = [&](int offset, int3 corner) {
                const uint32_t to = base + at.slot * hopper.stage_bytes + WEIGHT_BYTES + offset;
                if (shares_x) tma::load(to, x_map, corner, full(at.slot), tma::ToPair{});
                else tma::load(to, x_map, corner, full(at.slot));
            };
            const int column = Format::x_column(step);
            if (x_across) {
#pragma unroll 1
                for (int box = 0; box * 64 < tokens; box++) {
                    load(box * 8192 + x_sharer * 4096,
                         {token + box * 64, column + x_sharer * 32, x_batch});
                }
            } else if (left > 0) {
                load(x_sharer * share * 128, {column, token + x_sharer * share, x_batch});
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

    DEVICE void wait_for_next_stage() const { full(at.slot).wait(at.parity); }

    // Sets the `sums` of the first `tokens` to the product of the next `steps` stages, at least
    // one. `issued` runs as soon as the tensor cores have been handed the last of it.
    template <class Issued>
    DEVICE void multiply(Sums& sums, int group, int panel, int tokens, int steps, Issued issued) {
        const Reader reader(*this, group);
        const auto by_width = [&]<bool WEIGHTS_ACROSS, bool X_ACROSS>() INLINED {
            // The rarer layouts get fewer loops.
            constexpr int UNIT = X_ACROSS ? 64 : WEIGHTS_ACROSS ? 32 : 16;
            with_constant<0, TOKENS / UNIT>(uint32_t(tokens - 1) / UNIT, [&](auto index) INLINED {
                constexpr int WIDTH = (index.value + 1) * UNIT;
                if constexpr (Format::IN_PARTS) issue_parts<WIDTH>(sums, reader, steps);
                else issue<WIDTH, WEIGHTS_ACROSS, X_ACROSS>(sums, reader, panel, steps, issued);
            });
        };
        const auto by_weights = [&]<bool X_ACROSS>() INLINED {
            if (Format::MAY_CROSS && hopper.weights_across) {
                return by_width.template operator()<Format::MAY_CROSS, X_ACROSS>();
            }
            by_width.template operator()<false, X_ACROSS>();
        };
        wgmma::pin(sums);
        if (X_MAY_CROSS && hopper.x_across) by_weights.template operator()<X_MAY_CROSS>();
        else by_weights.template operator()<false>();
        wgmma::pin(sums);
    }

  private:
    static constexpr bool X_MAY_CROSS = Format::X_MAY_CROSS;
    // Each lane that reads a stage itself says when it is done. Otherwise one speaks for the warp.
    static constexpr int ARRIVALS = Format::OWNS_REGISTERS ? 32 : 1;

    const Parameters& hopper;
    int stages;
    uint32_t base, barriers;
    Cursor at;

    DEVICE Mbarrier full(int slot) const { return {barriers + 16 * slot}; }
    DEVICE Mbarrier empty(int slot) const { return {barriers + 16 * slot + 8}; }

    // A multiplying thread's view of the stages.
    struct Reader {
        int thread, group, stage_bytes, sharers;
        uint32_t first_empty, other_empty;

        DEVICE Reader(const Pipeline& pipeline, int group)
            : thread(opaque(threadIdx.x % 128)), group(group),
              stage_bytes(pipeline.hopper.stage_bytes), sharers(pipeline.hopper.sharers),
              first_empty(cluster::address_in(sharers == 1 ? cluster::rank() : thread % 2,
                                              pipeline.empty(0).address)),
              other_empty(cluster::address_in(sharers == 1 ? cluster::rank() : ~thread % 2u,
                                              pipeline.empty(0).address)) {}

        DEVICE int slab(int slot, int i) const {
            return slot * stage_bytes + (group * SLABS + i) * Format::SLAB_BYTES;
        }
        DEVICE int x(int slot) const { return slot * stage_bytes + WEIGHT_BYTES; }

        // Tells the blocks that fill a stage that this warp is done with it.
        DEVICE void release(int slot, bool spent = true) const {
            if (ARRIVALS == 1) {
                cluster::arrive_at(first_empty + 16 * slot, spent && thread % 32 < sharers);
            } else {
                cluster::arrive_at(first_empty + 16 * slot, spent);
                cluster::arrive_at(other_empty + 16 * slot, spent && sharers > 1);
            }
        }
    };

    DEVICE int take_stage() {
        const int slot = at.slot;
        wait_for_next_stage();
        at.advance(stages);
        return slot;
    }

    // One slab is always in flight while the next is issued.
    template <int WIDTH, bool WEIGHTS_ACROSS, bool X_ACROSS, class Issued>
    DEVICE void issue(Sums& sums, const Reader& reader, int panel, int steps, Issued issued) {
        int previous = 0, step = 0;
        uint32_t held[SLABS] = {};
#pragma unroll 1
        do {
            const int slot = take_stage();
            uint32_t fetched[SLABS];
#pragma unroll
            for (int i = 0; i < SLABS; i++)
                fetched[i] = Format::fetch(base + reader.slab(slot, i), reader.thread);
            if (Format::OWNS_REGISTERS) wgmma::wait<SLABS - 1>();
#pragma unroll
            for (int i = 0; i < SLABS; i++) {
                Format::template issue<WIDTH, WEIGHTS_ACROSS, X_ACROSS>(
                    hopper, sums[i], i,
                    {base, reader.slab(slot, i), reader.x(slot), step > 0, fetched[i], panel,
                     &held[i]});
                wgmma::commit();
                if (i > 0) continue;
                wgmma::wait<1>();
                reader.release(previous, step > 0);
            }
            previous = slot;
        } while (++step < steps);
        issued();
        wgmma::wait<0>();
        reader.release(previous);
    }

    // Multiplies the six pairs of parts that matter, smallest first. Tensor cores truncate as they
    // add, so after each step the sums move to the totals.
    template <int WIDTH>
    DEVICE void issue_parts(Sums& totals, const Reader& reader, int steps) {
        f32 sums[SLABS][1][WIDTH / 2] = {};
        each_of<SLABS, WIDTH / 2>([&](int i, int j) { totals[i][j] = 0; });
        const auto pair = [&](int i, int weights, int x, bool keep = true) {
            Format::template issue<WIDTH, false, false>(
                hopper, sums[i][0], i, {base, reader.slab(weights, i), reader.x(x), keep});
        };
        const auto drain = [&](int i) {
            wgmma::pin(sums[i]);
            each_of<1, WIDTH / 2>([&](int, int j) { totals[i][j] += sums[i][0][j]; });
            wgmma::pin(sums[i]);
        };
#pragma unroll 1
        do {
            const int low = take_stage(), high = take_stage();
            each_of<SLABS, 1>([&](int i, int) { pair(i, high, low, false), pair(i, low, high); });
            wgmma::commit();
            const int middle = take_stage();
#pragma unroll
            for (int i = 0; i < SLABS; i++) {
                pair(i, middle, middle), pair(i, high, middle), pair(i, middle, high);
                pair(i, high, high);
                wgmma::commit();
                wgmma::wait<1>();
                if (i == 0) reader.release(low);
            }
            drain(0);
            wgmma::wait<0>();
            reader.release(high), reader.release(middle);
            drain(1);
        } while ((steps -= 3) > 0);
    }
};

// Stages 16 tokens of a warpgroup's panel, from `FIRST` on.
template <class Format, int FIRST, int SUMS>
DEVICE void stage_tokens(f32* staged, const f32 (&sums)[2][SUMS]) {
    each_of<2, 2>([&](int half, int octet) {
        f32* corner =
            staged + 8 * octet * STAGED_PITCH + Format::first_row(half, threadIdx.x / 32 % 4);
        stage_fragment<Format::SPREAD>(corner, &sums[half][FIRST / 2 + 4 * octet]);
    });
}
