// Conversions to and from the device's 2:4 storage, each in one pass.
//
// A block of threads takes one block of that storage, and a thread one span: 16 columns of a row.
#include "gemm/reader.cuh"

// In the order of the Rust enum.
enum Ranking { MAGNITUDE, COLUMN_SCALES, SCORES, MASK, UNCHANGED };

struct Conversion {
    // The dense matrix, or the exchange format's values.
    Strided dense;
    // The scales, scores or mask, or the exchange format's metadata.
    Strided guide;
    char* packed;
    // The complement of `row << 32 | group` for the first crowded group. It starts at zero.
    unsigned long long* crowded;
    int n, k, ranking;
    // Whether `dense` can be accessed in aligned groups of four.
    int vectors;
};

template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <class T>
DEVICE Bits<T> magnitude(T value) {
    if constexpr (sizeof(T) == 2) return reinterpret_cast<uint16_t&>(value) & 0x7FFF;
    else return reinterpret_cast<Bits<T>&>(value) << 1 >> 1;
}

// Orders values by sign and size, with both zeros equal and every NaN highest.
template <class T>
DEVICE Bits<T> rank_of(T value) {
    constexpr Bits<T> ZERO = ~(~Bits<T>{} >> 1);
    return value != value ? ~Bits<T>{}
           : value < 0    ? ZERO - magnitude(value)
                          : ZERO + magnitude(value);
}

DEVICE uint32_t nibble_of(uint32_t mask) { return (__ffs(mask) - 1) | (31 - __clz(mask)) << 2; }

// The nibble of the two highest keys. The lower index wins a tie.
template <class Key>
DEVICE uint32_t highest_two(const Key (&keys)[4]) {
    uint32_t mask = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int wins = 0;
#pragma unroll
        for (int j = 0; j < 4; j++) wins += j < i ? keys[i] > keys[j] : j > i && keys[i] >= keys[j];
        mask |= (wins >= 2) << i;
    }
    return nibble_of(mask);
}

template <class T>
struct Span {
    using Group = Vector<T, 4>;
    using Kept = Vector<T, 8>;

    const Conversion& job;
    int row, span;

    DEVICE explicit Span(const Conversion& job) : job(job) {
        const uint32_t blocks_per_slab = (job.k + 63) / 64;
        const Quarter quarter(job.dense);
        row = blockIdx.x / blocks_per_slab * 64 + quarter.row;
        span = blockIdx.x % blocks_per_slab * 4 + quarter.piece;
    }

    DEVICE char* block() const {
        return job.packed + size_t{blockIdx.x} * Packed24<T>::BLOCK_BYTES;
    }
    DEVICE Kept& kept() const {
        return *reinterpret_cast<Kept*>(block() + Packed24<T>::span_offset(row & 63, span & 3));
    }
    DEVICE uint16_t& nibbles() const {
        return *reinterpret_cast<uint16_t*>(block() +
                                            Packed24<T>::nibbles_offset(row & 63, span & 3));
    }
    DEVICE int column(int group) const { return 16 * span + 4 * group; }
    // Rows of padding have no columns.
    DEVICE int width() const { return row < job.n ? job.k : 0; }

    template <class Value>
    DEVICE Vector<Value, 4> read_guide(int group) const {
        return RowReader<Value>(job.guide, 0, row).fetch_any(job.guide, column(group), width());
    }

    DEVICE void read(Group (&groups)[4]) const {
        with_fetch(job.vectors && column(4) <= width(), width(), [&](auto fetch) {
#pragma unroll
            for (int g = 0; g < 4; g++)
                groups[g] = fetch(RowReader<T>(job.dense, 0, row), job.dense, column(g));
        });
    }

    // The nibble of a group. A mask also clears the weights that it hides.
    DEVICE uint32_t choose(int ranking, int group, Group& weights) const {
        if (ranking == UNCHANGED) return nibbles() >> 4 * group & 15;
        Bits<T> keys[4];
        if (ranking == MAGNITUDE) {
#pragma unroll
            for (int i = 0; i < 4; i++) keys[i] = magnitude(weights.at[i]);
        } else if (ranking == MASK) {
            const Group mask = read_guide<T>(group);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                keys[i] = magnitude(mask.at[i]) != 0;
                if (!keys[i]) weights.at[i] = narrow<T>(0);
            }
        } else {
            const Vector<f32, 4> guide = read_guide<f32>(group);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const Accumulator<T> score =
                    ranking == SCORES ? guide.at[i] : fabs(widen(weights.at[i]) * guide.at[i]);
                keys[i] = column(group) + i < width() ? rank_of(score) : 0;
            }
        }
        return highest_two(keys);
    }

    DEVICE void prune(int ranking) const {
        Group groups[4];
        read(groups);
        Kept values;
        uint32_t chosen = 0;
#pragma unroll
        for (int g = 0; g < 4; g++) {
            const uint32_t nibble = choose(ranking, g, groups[g]), low = nibble & 3,
                           high = nibble >> 2;
            const T first = groups[g].at[0], second = groups[g].at[1], third = groups[g].at[2],
                    fourth = groups[g].at[3];
            values.at[2 * g] = low == 0 ? first : low == 1 ? second : third;
            values.at[2 * g + 1] = high == 1 ? second : high == 2 ? third : fourth;
            chosen |= nibble << 4 * g;
        }
        kept() = values;
        nibbles() = chosen;
    }

    DEVICE void prune() const {
        if (job.ranking == MAGNITUDE) prune(MAGNITUDE);
        else prune(job.ranking);
    }

    DEVICE void find_crowded() const {
        Group groups[4];
        read(groups);
#pragma unroll
        for (int g = 0; g < 4; g++) {
            int present = 0;
            for (T value : groups[g].at) present += magnitude(value) != 0;
            const unsigned long long place = ~(uint64_t(row) << 32 | column(g) / 4);
            // Reading first spares a dense matrix an atomic for every group.
            if (present > 2 && place > __ldcg(job.crowded)) atomicMax(job.crowded, place);
        }
    }

    DEVICE void decompress() const {
        const Kept values = kept();
        const uint32_t chosen = nibbles();
#pragma unroll
        for (int g = 0; g < 4; g++) {
            const Group group =
                expand_group(values.at[2 * g], values.at[2 * g + 1], chosen >> 4 * g);
            T* first = job.dense.at<T>(0, row, column(g));
            if (job.vectors && column(g) + 4 <= width()) {
                *reinterpret_cast<Group*>(first) = group;
                continue;
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (column(g) + i < width()) first[i * job.dense.column] = group.at[i];
            }
        }
    }

    DEVICE Vector<T, 2>& exchanged_pair(int group) const {
        return *reinterpret_cast<Vector<T, 2>*>(job.dense.at<T>(0, row, column(group) / 2));
    }
    DEVICE uint16_t& exchanged_masks() const { return *job.guide.at<uint16_t>(0, row, span); }

    DEVICE void from_exchange() const {
        Kept values;
        uint32_t chosen = 0;
#pragma unroll
        for (int g = 0; g < 4; g++) {
            const bool exists = column(g) < width();
            const auto pair = exists ? exchanged_pair(g) : Vector<T, 2>{narrow<T>(0), narrow<T>(0)};
            values.at[2 * g] = pair.at[0];
            values.at[2 * g + 1] = pair.at[1];
            chosen |= nibble_of(exists ? exchanged_masks() >> 4 * g & 15 : 3) << 4 * g;
        }
        kept() = values;
        nibbles() = chosen;
    }

    DEVICE void to_exchange() const {
        const Kept values = kept();
        const uint32_t chosen = nibbles();
        uint32_t masks = 0;
#pragma unroll
        for (int g = 0; g < 4; g++) {
            if (column(g) >= width()) continue;
            exchanged_pair(g) = {values.at[2 * g], values.at[2 * g + 1]};
            masks |= (1 << (chosen >> 4 * g & 3) | 1 << (chosen >> (4 * g + 2) & 3)) << 4 * g;
        }
        if (span / 2 * 32 < width()) exchanged_masks() = masks;
    }
};

#define KERNEL(name, T)                                      \
    extern "C" __global__ void __launch_bounds__(256)        \
        name##_##T(const __grid_constant__ Conversion job) { \
        Span<T>(job).name();                                 \
    }
#define KERNELS(name) KERNEL(name, f16) KERNEL(name, bf16) KERNEL(name, f32) KERNEL(name, f64)

KERNELS(prune)
KERNELS(find_crowded)
KERNELS(decompress)
KERNELS(from_exchange)
KERNELS(to_exchange)

// Follows each kernel that writes the storage. Kernels that come after it find those writes
// complete, even if they start early.
extern "C" __global__ void settle(int) {}
