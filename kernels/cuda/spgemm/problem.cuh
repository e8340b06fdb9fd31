// What every SpGEMM kernel receives, and the choice of an accumulator for a row.
// backend-cuda/src/spgemm/problem.rs mirrors Algorithm, Bin, Summary and Problem.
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

// The numeric kernels, in launch order: the longest rows start first.
enum Bin : u8 {
    BitmapSplit,
    EscWindows,
    HashWindows,
    BitmapLarge,
    BitmapSmall,
    Esc2048,
    Esc1024,
    Hash256,
    Hash128,
    Esc512,
    EscWide,
    Esc256,
    Esc128,
    Esc64,
    Merge,
    BINS,
    Empty = BINS,
};

// The teams of the symbolic phase.
enum Queue : u32 { GiantRows, BlockRows, WarpRows, ShortRows, QUEUES };

struct alignas(16) Profile {
    u32 products;     // saturates at NONE
    u32 first, last;  // bounds on the columns
    u32 entries;      // before filters

    DEVICE u32 span() const { return last - first + 1; }
};

// Zero between calls.
struct Counters {
    u64 heavy_products;
    u32 queued[QUEUES];
    u32 heavy_taken;
    u32 tiles_done;
    u32 binned[BINS];
};

// What the host waits for.
struct Summary {
    u64 entries;
    u64 heavy_products;  // in rows that a whole block counted
    u32 binned[BINS];
    u32 ready;
};

struct Csr {
    const u64* offsets;
    const u32* columns;
    const void* values;
};

struct Problem {
    Csr a, b;
    u64* offsets;
    u32* columns;  // null while the numeric kernels only count what the filters keep
    void* values;
    u64 least_kept;  // magnitude bits; 0 keeps all

    Profile* profiles;  // per row, unless merged
    u32* lengths;       // per row, of the result
    Bin* bins;          // per row
    u32* lists;         // 2 * list_capacity rows: by queue, and later by bin
    u64* tile_starts;   // per tile of rows, its first entry
    u32* tile_places;   // per tile and bin, its first place in the bin; then where each bin starts
    Counters* counters;
    Summary* summary;  // in host memory

    u32 rows, width, list_capacity;
    Algorithm algorithm;
    u32 merge_limit;         // products; 0 if 32 bits cannot index b
    u32 warp_limit;          // the most products that one warp takes
    u32 small_bitmap_bytes;  // the dynamic shared memory of BitmapSmall

    // Of this launch.
    u32 lead_blocks;  // that take the long rows, in the symbolic kernels
    u32 list_start, list_length;
    u32 shared_bytes;
    u32 max_pieces, piece_products;  // how BitmapSplit divides a row among blocks
};

// A row of a. Teams without work hold an empty one with index NONE.
struct Row {
    u32 index = NONE;
    u32 length = 0;
    u64 start = 0;

    Row() = default;
    DEVICE Row(const Problem& p, u32 row) : index(row), start(__ldg(p.a.offsets + row)) {
        length = u32(__ldg(p.a.offsets + row + 1) - start);
    }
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

constexpr u32 MERGE_WAYS = 8;
constexpr u32 MERGE_ENTRIES = 32;
constexpr u32 BITMAP_COLUMNS = 1 << 17;
constexpr u32 GIANT_PRODUCTS = 1 << 14;

// Whether a 32-bit sort key holds a column of the span beside an index below `slots`.
DEVICE bool packs(u32 span, u32 slots) { return span < NONE / slots; }

DEVICE Bin esc_bin(u32 work, u32 span) {
    if (work <= 64 && packs(span, 64)) return Esc64;
    if (work <= 128 && packs(span, 128)) return Esc128;
    if (work <= 256) return packs(span, 256) ? Esc256 : EscWide;
    if (work <= 512 && packs(span, 512)) return Esc512;
    if (work <= 1024 && packs(span, 1024)) return Esc1024;
    return work <= 2048 && packs(span, 2048) ? Esc2048 : EscWindows;
}

DEVICE Bin choose_bin(const Problem& p, u32 length, Profile row) {
    if (row.entries == 0) return Empty;
    // An entry of a costs about a product, even where its row of b is empty.
    const u32 work = max(row.products, length), span = row.span();
    const bool warp_hashes = row.entries <= 256 && work <= p.warp_limit && packs(span, 512);
    const Bin hash = !warp_hashes ? HashWindows : row.entries <= 128 ? Hash128 : Hash256;
    if (p.algorithm == Algorithm::Hash) return hash;
    if (p.algorithm == Algorithm::Esc) return esc_bin(work, span);

    if (length <= MERGE_WAYS && row.products <= p.merge_limit && row.entries <= MERGE_ENTRIES) {
        return Merge;
    }
    // Hashing sorts entries where ESC sorts products, so it pays when many products share a column.
    if (warp_hashes && work > 256 && row.products >= 2 * row.entries) return hash;
    const bool dense_enough = span <= BITMAP_COLUMNS || (work > 2048 && span / 128 <= work);
    if (work <= 512 || !dense_enough) return esc_bin(work, span);
    if (work > GIANT_PRODUCTS) return BitmapSplit;
    const bool small = span <= BITMAP_COLUMNS && work <= GIANT_PRODUCTS / 2 &&
                       span / 5 + max(row.entries, 128u) * 10 + 64 <= p.small_bitmap_bytes;
    return small ? BitmapSmall : BitmapLarge;
}

// Ends the symbolic phase of a row.
DEVICE void record(const Problem& p, Row row, Profile profile) {
    const Bin bin = choose_bin(p, row.length, profile);
    p.lengths[row.index] = profile.entries;
    p.bins[row.index] = bin;
    if (bin < Merge) p.profiles[row.index] = profile;
}

}  // namespace spgemm
