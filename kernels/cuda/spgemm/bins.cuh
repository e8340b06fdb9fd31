// The choice of an accumulator for a row, by a model of its work.
#pragma once

#include "spgemm/problem.cuh"

namespace spgemm {

constexpr u32 MERGE_WAYS = 8;
// A sum, a column and a flag.
constexpr u32 MASKED_ENTRY_BYTES = 13;

// Whether a 32-bit sort key holds a column of the span beside an index below `slots`.
DEVICE bool packs(u32 span, u32 slots) { return span < NONE / slots; }

// In products. A team loads one entry of a per thread at a time, so many entries need many threads
// even where their rows of b are short.
DEVICE u32 estimate_work(u32 length, Profile row) {
    return max(row.products, 4 * min(length, NONE / 4));
}

// The two kernels with 64-bit keys take any span.
DEVICE Bin esc_bin(u32 work, u32 span) {
    const u32 slots = max(64u, 1u << (32 - __clz(min(work, 4096u) - 1)));
    if (slots > 2048 || !packs(span, slots)) return work <= 256 ? EscWide : EscWindows;
    return Bin(Esc64 - (__ffs(slots / 64) - 1));
}

// The smallest block that has these bytes, and whose warps have at most `warp_work` each.
DEVICE Bin block_bin(const Problem& p, u64 bytes, u32 work, u32 warp_work) {
    u32 bin = Block32;
    for (u32 warps = 1; bin > Block1024; bin--, warps *= 2) {
        if (bytes + 1024 + 20 * 32 * warps <= p.block_bytes[bin] && work <= warps * warp_work)
            break;
    }
    return Bin(bin);
}

// `all_products` is the size of the whole job, of which no warp should have a large part.
DEVICE Bin choose_bin(const Problem& p, u32 length, Profile row, u64 all_products) {
    if (row.entries == 0) return Empty;
    const u32 work = estimate_work(length, row), span = row.span();
    const u32 warp_work = u32(min(max(all_products >> 13, 512ull), 1ull << 14));
    if (p.filter.mask_leads)
        return block_bin(p, u64(row.entries) * MASKED_ENTRY_BYTES, work, warp_work);

    const bool warp_hashes = row.entries <= 256 && packs(span, 512);
    const Bin hash = row.entries <= 128 ? Hash128 : Hash256;
    if (p.algorithm == Algorithm::Hash)
        return warp_hashes && work <= 4 * warp_work ? hash : HashWindows;
    if (p.algorithm == Algorithm::Esc || work <= 256) return esc_bin(work, span);

    // Other accumulators add one row of b after another, which is slow where those are short.
    if (work <= 2048 && row.products / 6 < length) return esc_bin(work, span);
    // A bitmap needs no sort, but its cost grows with the span. Hashing sorts entries where ESC
    // sorts products, so it pays when many products share a column.
    const bool is_dense = span / 16 <= work;
    if (!is_dense && warp_hashes && work <= warp_work && row.products / 2 >= row.entries)
        return hash;
    if (!is_dense && (work <= 512 || span / 256 > work)) return esc_bin(work, span);
    // Wider rows go window by window.
    const u32 window = min(span, 1u << 18);
    return block_bin(p, window / 5 + u64(10.0f * row.entries * window / span), work, warp_work);
}

}  // namespace spgemm
