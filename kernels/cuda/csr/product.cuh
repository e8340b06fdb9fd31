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

// Has the block ask for `count` items, a line to a thread. It is safe before an earlier kernel
// ends.
template <class Item>
DEVICE void prefetch(const Item* items, u32 count) {
    const u32 index = threadIdx.x * (128 / sizeof(Item));
    if (index < count) asm volatile("prefetch.global.L2 [%0];" ::"l"(items + index));
}

// A thread's neighbouring columns, which move as one.
template <class T, int WIDTH>
struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) Pack {
    T values[WIDTH];
};

template <class T, int WIDTH>
using Sums = Pack<Accumulator<T>, WIDTH>;

// Adds `part(index)` for every `step`th index of `from..to`, with several loads in flight.
template <int TOGETHER, class Sum, int WIDTH, class Part>
DEVICE void add_parts(Pack<Sum, WIDTH>& sums, u32 from, u32 to, u32 step, Part part) {
#pragma unroll 1
    for (; from < to; from += TOGETHER * step) {
        Pack<Sum, WIDTH> parts[TOGETHER] = {};
        each_of<1, TOGETHER>([&](int, int i) {
            if (from + i * step < to) parts[i] = part(from + i * step);
        });
        each_of<TOGETHER, WIDTH>([&](int i, int j) { sums.values[j] += parts[i].values[j]; });
    }
}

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
        // The 16-bit types have the same activations.
        using Alike = std::conditional_t<sizeof(T) == 2, f16, T>;
        const auto activate = [&](Accumulator<T> value) {
            if (epilogue.activation > RELU) return activated<Alike>(epilogue.activation, value);
            return epilogue.activation == RELU && value < 0 ? 0 : value;
        };
        finish_values<T>(
            epilogue, values, [&](auto visit) { each(c, visit); }, [](auto) {},
            [&](auto visit) { each(last, visit); }, activate);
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
        add_parts<4>(sums, 0, run.count, 1,
                     [&](u32 index) { return Sums<T, 1>{products[slot(run[index])]}; });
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
    constexpr int CHUNKS_TOGETHER = sizeof(Sums<T, WIDTH>) > 16 ? 2 : 4;
    __shared__ struct Shared {
        Staged staged;
        Sums<T, WIDTH> chunk_sums[THREADS];
        // Where each row starts among the tile's entries.
        u16 starts[CAPACITY + 2];
    } shared;
    // Hidden, or the compiler would read a slow special register for this address in every loop.
    auto& [staged, chunk_sums, starts] =
        *static_cast<Shared*>(__cvta_shared_to_generic(opaque(shared_address(&shared))));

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
    // With one column the matrix is most of the traffic, and this would push x out of L2.
    if (!Staged::IS_VECTOR) prefetch(reinterpret_cast<const T*>(p.a.values) + from.entry, entries);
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
            add_parts<CHUNKS_TOGETHER>(sums, first * lanes + lane, end * lanes, lanes,
                                       [&](u32 index) { return chunk_sums[index]; });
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
    const auto* parts = reinterpret_cast<const Sums<T, 1>*>(p.partial_sums) + column;
    Sums<T, 1> sums = {};
    if (column < p.n) {
        if (group == 0) sums = parts[(2 * u64(first) + 1) * p.n];
        add_parts<16>(sums, first + 1 + group, tile + 1, 32 >> p.lane_bits,
                      [&](u32 part) { return parts[u64(part) * (2 * p.n)]; });
    }
    Accumulator<T> sum = sums.values[0];
#pragma unroll 1
    for (u32 reach = lanes; reach < 32; reach *= 2) sum += __shfl_xor_sync(~0u, sum, reach);
    if (group == 0 && column < p.n) finish<T, 1>(p, {sum}, boundary.mark.row, column);
}

}  // namespace csr
