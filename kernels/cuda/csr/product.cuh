// CSR times dense. A block takes a tile of `tiles.cuh` and a strip of columns.
//
// It stages the tile's entries in shared memory with coalesced loads; for a single column it stages
// their products with x instead. A group of threads then sums each row. To keep long rows from
// holding up the block, the tile is also cut into one chunk for each group, and chunks that lie
// inside such a row are summed first. Rows that span tiles leave partial sums for `join`. Every
// order of summation follows from the pattern, so results repeat bit for bit.
#pragma once

#include "csr/tiles.cuh"
#include "gemm/epilogue.cuh"

namespace csr {

constexpr u32 THREADS = 256;
// The most items in a tile, with the row that it may gain.
constexpr u32 VECTOR_CAPACITY = 2048, MATRIX_CAPACITY = 1024;

// Keeps an address in registers, where the compiler would work it out again for every load.
template <class Item>
DEVICE void pin(const Item*& address) {
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
}

// A thread's neighbouring columns, which move as one.
template <class T, int WIDTH>
struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) Pack {
    T values[WIDTH];
};

template <class T, int WIDTH>
using Sums = Pack<Accumulator<T>, WIDTH>;

template <class T, int WIDTH>
DEVICE Pack<T, WIDTH>& pack_at(const Strided& matrix, u32 row, u32 column) {
    const u64 index = row * matrix.row + column * (WIDTH > 1 ? 1 : matrix.column);
    return *reinterpret_cast<Pack<T, WIDTH>*>(reinterpret_cast<T*>(matrix.address) + index);
}

// The activations past ReLU would be most of every kernel's code, so they are called.
template <class T>
__device__ __noinline__ Accumulator<T> activated(int activation, Accumulator<T> value) {
    Accumulator<T> values[1][1] = {{value}};
    Activations<T>::apply(activation, values);
    return values[0][0];
}

template <class T, int WIDTH>
DEVICE void finish(const Product& p, Sums<T, WIDTH> sums, u32 row, u32 column) {
    const Epilogue& epilogue = p.epilogue;
    const auto load = [&](const Strided& term) {
        return term.address ? pack_at<T, WIDTH>(term, row, column) : Pack<T, WIDTH>{};
    };
    Pack<T, WIDTH> pack;
    if (p.is_bare) {
        each_of<1, WIDTH>([&](int, int j) {
            pack.values[j] = narrow<T>(scaled<T>(epilogue, sums.values[j], 0));
        });
    } else {
        const auto bias = load(epilogue.bias), c = load(epilogue.c), last = load(epilogue.residual);
        Accumulator<T> values[1][WIDTH];
        const auto each = [&](const Pack<T, WIDTH>& term, auto visit) {
            each_of<1, WIDTH>([&](int i, int j) { visit(i, j, widen(term.values[j])); });
        };
        each(bias, [&](int i, int j, auto value) {
            values[i][j] = scaled<T>(epilogue, sums.values[j], value);
        });
        const auto add_c_and_call = [&](auto visit) {
            each(c, visit);
            if (epilogue.activation <= RELU) return;
            each_of<1, WIDTH>([&](int i, int j) {
                values[i][j] = activated<std::conditional_t<sizeof(T) == 2, f16, T>>(
                    epilogue.activation, values[i][j]);
            });
        };
        Epilogue inlined = epilogue;
        inlined.activation = epilogue.activation == RELU ? RELU : NONE;
        finish_values<T>(
            inlined, values, add_c_and_call, [](auto) {}, [&](auto visit) { each(last, visit); });
        each_of<1, WIDTH>([&](int i, int j) { pack.values[j] = narrow<T>(values[i][j]); });
    }
    pack_at<T, WIDTH>(epilogue.out, row, column) = pack;
}

// A thread's columns of x.
template <class T, int WIDTH>
struct Columns {
    const char* first;
    u32 pitch;

    DEVICE Columns(const Product& p, u32 column)
        : first(reinterpret_cast<char*>(&pack_at<T, WIDTH>(p.x, 0, column))), pitch(p.x_pitch) {
        pin(first);
    }

    DEVICE Pack<T, WIDTH> operator[](u32 row) const {
        const Pack<T, WIDTH>* address;
        asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(pitch), "l"(first));
        __builtin_assume(__isGlobal(address));
        return *address;
    }
};

// A thread's share of a tile's entries: every `THREADS`th.
template <int CAPACITY>
struct Share {
    static constexpr int MOST = CAPACITY / THREADS;
    u64 first;
    int span;

    // Past the tile's end they are zero.
    template <class Item>
    DEVICE void load(Item (&to)[MOST], const void* array) const {
        const Item* from = static_cast<const Item*>(array) + first;
        pin(from);
        each_of<1, MOST>([&](int, int i) {
            to[i] = i * int(THREADS) < span ? __ldcs(from + i * THREADS) : Item{};
        });
    }
};

// Consecutive entries of a tile, but for a gap after the first `head`.
struct Run {
    u32 first, count, head, gap;

    DEVICE u32 operator[](u32 index) const { return first + index + (index < head ? 0 : gap); }
};

// A tile in shared memory for one column of x: the products.
template <class T>
struct StagedProducts {
    static constexpr int WIDTH = 1, CAPACITY = VECTOR_CAPACITY, MOST = Share<CAPACITY>::MOST;
    static constexpr bool IS_VECTOR = true;
    Accumulator<T> products[CAPACITY + CAPACITY / 16];

    // Padded, or rows of even length would meet in a few banks.
    static DEVICE u32 slot(u32 entry) { return entry + entry / (128 / sizeof(Accumulator<T>)); }

    DEVICE void fill(const u32 (&columns)[MOST], const T (&values)[MOST], Columns<T, 1> x) {
        T factors[MOST];
        each_of<1, MOST>([&](int, int i) { factors[i] = x[columns[i]].values[0]; });
        Accumulator<T>* own = products + slot(threadIdx.x);
        each_of<1, MOST>(
            [&](int, int i) { own[slot(i * THREADS)] = widen(values[i]) * widen(factors[i]); });
    }

    DEVICE void add(Sums<T, 1>& sums, Run run, Columns<T, 1>) const {
#pragma unroll 1
        for (u32 done = 0; done < run.count; done += 4) {
            each_of<1, 4>([&](int, int i) {
                if (done + i < run.count) sums.values[0] += products[slot(run[done + i])];
            });
        }
    }
};

// A tile in shared memory for several columns: each entry's column and value.
template <class T, int COLUMNS>
struct StagedEntries {
    static constexpr int WIDTH = COLUMNS, CAPACITY = MATRIX_CAPACITY, MOST = Share<CAPACITY>::MOST;
    static constexpr bool IS_VECTOR = false;
    // The loads of x that a thread has in flight.
    static constexpr int TOGETHER = 4;

    struct alignas(2 * sizeof(Accumulator<T>)) Entry {
        Accumulator<T> value;
        u32 column;
    } entries[CAPACITY];

    DEVICE void fill(const u32 (&columns)[MOST], const T (&values)[MOST], Columns<T, WIDTH>) {
        each_of<1, MOST>([&](int, int i) {
            entries[i * THREADS + threadIdx.x] = {widen(values[i]), columns[i]};
        });
    }

    DEVICE void add(Sums<T, WIDTH>& sums, Run run, Columns<T, WIDTH> x) const {
#pragma unroll 1
        for (u32 done = 0; done < run.count; done += TOGETHER) {
            Accumulator<T> values[TOGETHER];
            Pack<T, WIDTH> factors[TOGETHER];
            each_of<1, TOGETHER>([&](int, int i) {
                if (i > 0 && done + i >= run.count) return;
                const Entry entry = entries[run[done + i]];
                values[i] = entry.value, factors[i] = x[entry.column];
            });
            each_of<TOGETHER, WIDTH>([&](int i, int j) {
                if (i > 0 && done + i >= run.count) return;
                sums.values[j] = fma(values[i], widen(factors[i].values[j]), sums.values[j]);
            });
        }
    }
};

template <class T, class Staged>
DEVICE void multiply(const Product& p) {
    constexpr int WIDTH = Staged::WIDTH, CAPACITY = Staged::CAPACITY;
    constexpr int CHUNKS_TOGETHER = Staged::IS_VECTOR ? 4 : 1;
    __shared__ Staged staged;
    __shared__ Sums<T, WIDTH> chunk_sums[THREADS];
    // Where each row starts among the tile's entries.
    __shared__ u16 starts[CAPACITY + 2];

    // The pattern never changes, so it loads while the previous kernel drains.
    if (!p.planned) wait_for_earlier_kernels();
    const Boundary from(p, blockIdx.x), to(p, blockIdx.x + 1);
    const u32 rows = to.mark.row - from.mark.row + to.splits_row(), entries = to.entry - from.entry;
    const u32 lane_bits = Staged::IS_VECTOR ? 0 : p.lane_bits, lanes = 1 << lane_bits;
    const u32 lane = threadIdx.x & (lanes - 1), group = threadIdx.x >> lane_bits;
    const u32 column = (blockIdx.y * lanes + lane) * WIDTH;
    const u32 even_share = (max(entries, 1u) - 1) * lanes / THREADS;
    const u32 chunk_bits = Staged::IS_VECTOR ? 3 : 32 - __clz(even_share | 7);
    const u32 chunk_size = 1 << chunk_bits, long_row = 2 * chunk_size;
    static_assert(VECTOR_CAPACITY <= THREADS << 3);

    const Share<CAPACITY> share = {from.entry + threadIdx.x, int(entries - threadIdx.x)};
    u32 columns[Staged::MOST];
    share.load(columns, p.a.columns);
    bool has_long_row = false;
    // Only the first and last rows leave the tile, so the low words of the offsets will do.
    const u32* offsets = reinterpret_cast<const u32*>(p.a.offsets + from.mark.row);
#pragma unroll 1
    for (u32 row = threadIdx.x; row < rows; row += THREADS) {
        const u32 start = row == 0 ? 0 : offsets[2 * row] - u32(from.entry);
        const u32 end = row == rows - 1 ? entries : offsets[2 * row + 2] - u32(from.entry);
        starts[row] = start;
        has_long_row |= end - start >= long_row;
    }
    if (threadIdx.x == 0) starts[rows] = entries;
    if (p.planned) wait_for_earlier_kernels();
    T values[Staged::MOST];
    share.load(values, p.a.values);
    const Columns<T, WIDTH> x(p, column);
    staged.fill(columns, values, x);

    if (__syncthreads_or(has_long_row)) {
        const u32 first = group << chunk_bits;
        // Products are summed sooner than they are found to be of no use.
        const auto is_wanted = [&] {
            const u32 next =
                partition_point(1u, rows, [&](u32 row) { return starts[row] <= first; });
            return first + chunk_size <= starts[next] &&
                   starts[next] - starts[next - 1] >= long_row;
        };
        if (first + chunk_size <= entries && column < p.n && (Staged::IS_VECTOR || is_wanted())) {
            Sums<T, WIDTH> sums = {};
            staged.add(sums, {first, chunk_size, ~0u, 0}, x);
            chunk_sums[threadIdx.x] = sums;
        }
        __syncthreads();
    }
    if (column >= p.n) return;

#pragma unroll 1
    for (u32 row = group; row < rows; row += THREADS >> lane_bits) {
        const u32 start = starts[row], length = starts[row + 1] - start;
        Sums<T, WIDTH> sums = {};
        Run loose = {start, length, length, 0};
        if (length >= long_row) {
            const u32 first = (start + chunk_size - 1) >> chunk_bits;
            const u32 end = (start + length) >> chunk_bits, gap = (end - first) << chunk_bits;
            loose = {start, length - gap, (first << chunk_bits) - start, gap};
#pragma unroll 1
            for (u32 chunk = first; chunk < end; chunk += CHUNKS_TOGETHER) {
                each_of<CHUNKS_TOGETHER, WIDTH>([&](int i, int j) {
                    if (chunk + i < end)
                        sums.values[j] += chunk_sums[(chunk + i) * lanes + lane].values[j];
                });
            }
        }
        staged.add(sums, loose, x);
        const bool continues = row == 0 && from.splits_row();
        if (continues || (row == rows - 1 && to.splits_row())) {
            const u64 slot = (2 * u64(blockIdx.x) + !continues) * p.n + column;
            reinterpret_cast<Sums<T, WIDTH>*>(p.partial_sums)[slot / WIDTH] = sums;
        } else {
            finish<T, WIDTH>(p, sums, from.mark.row + row, column);
        }
    }
}

// A warp takes a tile. If a split row ends there, it adds up the row's partial sums.
template <class T>
DEVICE void join(const Product& p) {
    wait_for_earlier_kernels();
    const u32 tile = thread_in_grid() / 32, lanes = 1 << p.lane_bits;
    if (tile >= p.tiles) return;
    const Boundary boundary(p, tile);
    const u64 first_item = boundary.mark.start + boundary.mark.row;
    if (!boundary.splits_row() || first_item + boundary.mark.length >= u64(tile + 1) * p.tile_items)
        return;

    const u32 group = threadIdx.x % 32 >> p.lane_bits, first = first_item / p.tile_items;
    const u32 column = blockIdx.y * lanes + (threadIdx.x & (lanes - 1));
    const auto* parts = reinterpret_cast<const Accumulator<T>*>(p.partial_sums) + column;
    Accumulator<T> sum = 0;
#pragma unroll 4
    for (u32 part = first + group; part <= tile && column < p.n; part += 32 >> p.lane_bits) {
        sum += parts[(2 * u64(part) + (part == first)) * p.n];
    }
#pragma unroll 1
    for (u32 reach = lanes; reach < 32; reach *= 2) sum += __shfl_xor_sync(~0u, sum, reach);
    if (group == 0 && column < p.n) finish<T, 1>(p, {sum}, boundary.mark.row, column);
}

}  // namespace csr
