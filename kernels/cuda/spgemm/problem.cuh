// What every SpGEMM kernel receives.
// backend-cuda/src/spgemm/problem.rs mirrors Algorithm, Bin, Summary, Filter and Problem.
#pragma once

#include "element.cuh"

#define DEVICE __device__ __forceinline__

namespace spgemm {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = unsigned long long;

// Never a row or a column.
constexpr u32 NONE = 0xffffffff;

// The only arithmetic on values. The intrinsics are never contracted, so a filtered product counts
// and writes the same bits.
struct Semiring {
    static constexpr int zero = 0;
    static DEVICE f32 multiply(f32 a, f32 b) { return __fmul_rn(a, b); }
    static DEVICE f64 multiply(f64 a, f64 b) { return __dmul_rn(a, b); }
    static DEVICE f32 add(f32 a, f32 b) { return __fadd_rn(a, b); }
    static DEVICE f64 add(f64 a, f64 b) { return __dadd_rn(a, b); }
};

enum class Algorithm : u32 { Auto, Esc, Hash };

// The numeric kernels, in launch order. The longest rows start first, and so do the kernels with
// the most shared memory, since a multiprocessor must drain before it can give more.
enum Bin : u8 {
    Block1024,  // threads a row, on a bitmap or a mask
    Block512,
    Block256,
    Block128,
    Block64,
    Block32,
    HashWindows,
    Hash256,  // entries a row
    Hash128,
    Merge,
    EscWindows,
    EscWide,
    Esc2048,  // products a row
    Esc1024,
    Esc512,
    Esc256,
    Esc128,
    Esc64,
    BINS,
    Empty = BINS,
    Undecided,
};

// The teams of the symbolic phase.
enum Queue : u32 { LongRows, BlockRows, WarpRows, ShortRows, QUEUES };

struct alignas(16) Profile {
    u32 products;     // saturates at NONE
    u32 first, last;  // bounds on the columns
    u32 entries;      // before filters

    DEVICE u32 span() const { return last - first + 1; }
};

// Zero between calls.
struct Counters {
    u64 products;  // of the queued rows, roughly
    u32 queued[QUEUES];
    u32 heavy_taken;
    u32 tiles_done;
    u32 giants;
    u32 binned[BINS];
};

// What the host waits for.
struct Summary {
    u64 entries;
    u64 products;
    u32 binned[BINS];
    u32 giants;  // rows that were set aside, uncounted
    u32 ready;
};

// A giant row, or its part in a range of columns. Mirrored in backend-cuda/src/spgemm/pieces.rs.
struct Piece {
    u32 row, terms;
    u32 first, last, clips;                    // its window
    u32 first_tile, first_key, first_product;  // among the pieces that are sorted together
    u64 products;
    u32 least, greatest;  // of their columns
    u32 first_run, entries;
    u32 entries_before;  // in the row
    u32 padding;

    DEVICE u32 column(u32 key) const { return key - first_key + first; }
};

constexpr u32 MAX_PIECES = 1024;

struct Csr {
    const u64* offsets;
    const u32* columns;
    const void* values;
};

// As core's Filter, with thresholds as integers.
struct Filter {
    const u64* mask_offsets;  // null without a mask
    const u32* mask_columns;
    u64 least_magnitude, least_rank, nan_magnitude;
    u32 first_row;
    u32 top_k;  // NONE keeps all
    bool by_magnitude, skip_diagonal, upper_triangle;
    bool mask_leads;   // the Block bins accumulate into the mask's row
    bool needs_count;  // filters by place or value, so the symbolic phase gives only bounds

    DEVICE bool drops() const { return needs_count || top_k != NONE; }
};

struct Problem {
    Csr a, b;
    u64* offsets;  // null if `place` need only list the rows
    u32* columns;  // null in a plan's repeat
    void* values;  // null while the numeric kernels only count what the filters keep
    Filter filter;

    Profile* profiles;  // per row, unless merged
    u32* lengths;       // per row, of the result
    Bin* bins;          // per row
    u32* lists;         // 2 * list_capacity rows: by queue, and later by bin
    u64* tile_starts;   // per tile of rows, its first entry
    u32* tile_places;   // per tile and bin, its first place in the bin; then where each bin starts
    Piece* pieces;      // MAX_PIECES
    Counters* counters;
    Summary* summary;  // in host memory

    u32 rows, width, list_capacity;
    Algorithm algorithm;
    u32 is_bf16;
    u32 merge_limit;  // products, in rows unlike their neighbours; 0 forbids merging
    u32 count_limit;  // the most work that one warp counts
    u32 giant_terms, giant_products;  // rows with more of either are set aside
    u32 block_bytes[Block32 + 1];     // the dynamic shared memory of each such bin

    // Of this launch.
    u32 lead_blocks;  // that take the long rows, in the symbolic kernels
    u32 list_start, list_length;
    u32 shared_bytes;
    u32 max_pieces, piece_products;  // how a bitmap row is divided among blocks
};

// f16 and bf16 share their kernels, in which the element type is u16.
template <class T>
DEVICE Accumulator<T> widen(const Problem& p, T value) {
    if constexpr (sizeof(T) > 2) return value;
    else return p.is_bf16 ? ::widen(__ushort_as_bfloat16(value)) : ::widen(__ushort_as_half(value));
}

template <class T>
DEVICE T narrow(const Problem& p, Accumulator<T> sum) {
    if constexpr (sizeof(T) > 2) return sum;
    else
        return p.is_bf16 ? __bfloat16_as_ushort(::narrow<bf16>(sum))
                         : __half_as_ushort(::narrow<f16>(sum));
}

// Where a row lies in its matrix.
struct Span {
    u64 start = 0;
    u32 length = 0;

    Span() = default;
    DEVICE Span(const u64* offsets, u32 row) : start(__ldg(offsets + row)) {
        length = u32(__ldg(offsets + row + 1) - start);
    }
};

// A row of a. Teams without work hold an empty one with index NONE.
struct Row : Span {
    u32 index = NONE;

    Row() = default;
    DEVICE Row(const Problem& p, u32 row) : Span(p.a.offsets, row), index(row) {}
    DEVICE bool exists() const { return index != NONE; }
};

// Row number `place` of this launch's bin.
struct Task {
    Row row;
    Profile profile = {};

    DEVICE Task(const Problem& p, u32 place) {
        if (place >= p.list_length) return;
        row = Row(p, p.lists[p.list_start + place]);
        profile = p.profiles[row.index];
    }
};

}  // namespace spgemm
