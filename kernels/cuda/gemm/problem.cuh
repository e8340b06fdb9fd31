// What the host tells a product kernel, and how the output is cut into tiles.
//
// Every kernel computes the transpose, weights times tokens, since only the left operand of a
// tensor core may be sparse. Weights come in slabs of 64 rows, and two slabs make a panel. A panel
// yields 128 output features, or 64 in the gated form, where its second slab comes from the gating
// weights.
#pragma once

#include "sparse24/layout.cuh"

constexpr int SLAB = 64, PANEL = 2 * SLAB;

// A batch of matrices, with strides in elements. A null address marks an absent operand.
struct Strided {
    char* address;
    int64_t batch, row, column;

    template <class T>
    DEVICE T* at(int in_batch, int in_row, int in_column) const {
        return reinterpret_cast<T*>(address) + in_batch * batch + in_row * row + in_column * column;
    }
};

// A number in the type that sums are kept in.
union Scalar {
    f32 single;
    f64 full;

    template <class T>
    DEVICE Accumulator<T> as() const {
        if constexpr (sizeof(T) == 8) return full;
        else return single;
    }
};

struct Epilogue {
    Strided out, c, residual, bias, gating_bias;
    Scalar alpha, beta;
    int activation;
    // No more than a bias, an activation and a residual, all of the operands' type in contiguous
    // rows.
    int plain;
    // With 16-bit operands: which of these are f32.
    int wide_out, wide_c, wide_residual;
};

struct Tile {
    int batch, token_tile, feature_tile;
};

struct Problem {
    Strided x;
    // The second is for the gated form. For 2:4 weights, `row` is the bytes of a slab.
    Strided weights[2];
    Epilogue epilogue;
    // Scratch for blocks that share a tile: their sums, and one zeroed counter per tile.
    char* partial_sums;
    uint32_t* arrivals;
    // If present, the kernel runs only while this word equals `run_if`.
    const uint32_t* condition;
    uint32_t run_if;
    int m, n, k;
    int tiles, token_tiles, feature_tiles;
    // Tiles run across this many feature tiles, then down the tokens, so that L2 holds their
    // weights.
    int band;
    // The depth of the ring in shared memory.
    int stages;
    // How many blocks share each tile's K.
    int splits;
    // Whether x and the weights can be read in aligned groups of four along K.
    int x_vectors, weight_vectors;

    DEVICE bool gated() const { return weights[1].address != nullptr; }
    DEVICE bool skipped() const { return condition && *condition != run_if; }

    DEVICE int panel_features() const { return gated() ? SLAB : PANEL; }
    DEVICE int source_of(int half) const { return gated() ? half : 0; }
    DEVICE int slab_of(int panel, int half) const { return gated() ? panel : 2 * panel + half; }

    // A slab past the end repeats the last one, and its sums go unused.
    template <class T>
    DEVICE const char* packed_block(int panel, int half, int step) const {
        const Strided& packed = weights[source_of(half)];
        return packed.address + min(slab_of(panel, half), (n - 1) >> 6) * packed.row +
               int64_t{step} * Packed24<T>::BLOCK_BYTES;
    }

    DEVICE Tile tile(uint32_t index) const {
        const uint32_t per_batch = token_tiles * feature_tiles, per_band = token_tiles * band;
        const uint32_t in_batch = index % per_batch, in_band = in_batch % per_band;
        const uint32_t first = in_batch / per_band * band;
        const uint32_t width = min(band, feature_tiles - int(first));
        return {int(index / per_batch), int(in_band / width), int(first + in_band % width)};
    }

    // The first and the end of the steps along K that one of a tile's blocks takes.
    DEVICE int2 share_of(int steps, int split) const {
        const int each = steps / splits, longer = steps % splits;
        const int first = split * each + min(split, longer);
        return {first, first + each + (split < longer)};
    }
};
