// A run is a few consecutive values of a row, on their way from global memory to registers.
//
// Fetching only starts the loads, and the matching `from_` function makes the values, so that many
// runs can be in flight. Every way passes through the same registers.
#pragma once

#include "gemm/reader.cuh"

template <class T>
class Run {
  public:
    static constexpr int LENGTH = sizeof(T) == 2 ? 8 : 4;
    // 16-bit values stay in pairs, which the compiler would otherwise part and join at each branch.
    using Values = Vector<std::conditional_t<sizeof(T) == 2, uint32_t, T>, 4>;

    // A run that is not `wanted` is zero.
    DEVICE void fetch_aligned(const T* first, bool wanted) {
        using Words = Vector<uint32_t, sizeof(Values) / 4>;
        put(0, wanted ? *reinterpret_cast<const Words*>(first) : Words{});
    }
    DEVICE Values from_aligned() const { return get<Values>(0); }

    // 16-bit values from any address, out of the two aligned pieces that hold them. The second may
    // reach a whole run further.
    DEVICE void fetch_shifted(const T* first) {
        const auto* pieces = reinterpret_cast<const uint4*>(size_t(first) & ~size_t{15});
        put(0, __ldca(pieces));
        put(4, __ldca(pieces + 1));
    }
    DEVICE Values from_shifted(const T* first) const {
        const uint32_t early = size_t(first) % 16;
        Run moved = *this;
#pragma unroll
        for (int i = 0; i < 6; i++) moved.words[i] = early & 8 ? words[i + 2] : words[i];
#pragma unroll
        for (int i = 0; i < 5; i++) {
            moved.words[i] = early & 4 ? moved.words[i + 1] : moved.words[i];
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            moved.words[i] = __funnelshift_r(moved.words[i], moved.words[i + 1], early * 8);
        }
        return moved.from_aligned();
    }

    // One load for each of the first `count` values. The others are zero.
    DEVICE void fetch_apart(const T* first, int64_t stride, int count) {
#pragma unroll
        for (int i = 0; i < LENGTH; i++, first += stride) {
            put(sizeof(T) == 8 ? 2 * i : i, load_bits_if(i < count, first));
        }
    }
    DEVICE Values from_apart() const {
        Run joined = *this;
        if constexpr (sizeof(T) == 2) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                joined.words[i] = __byte_perm(words[2 * i], words[2 * i + 1], 0x5410);
            }
        }
        return joined.from_aligned();
    }

  private:
    uint32_t words[sizeof(T) == 4 ? 4 : 8];

    template <class Value>
    DEVICE void put(int word, Value value) {
        memcpy(words + word, &value, sizeof value);
    }
    template <class Value>
    DEVICE Value get(int word) const {
        Value value;
        memcpy(&value, words + word, sizeof value);
        return value;
    }
};
