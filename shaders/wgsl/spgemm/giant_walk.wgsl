// Walks the products of giant rows. MEASURES finds the work in each tile of THREADS entries of A, and
// a prefix sum of that lets every workgroup of the other two steps take an equal share.
//
// The first walk leaves each slot's greatest exponent, and the one that ADDS sums in fixed point. Both
// use integer atomics, so the bits repeat. A tile's sums gather in a small table first, since atomics on
// one word of device memory run one after another, and a column may have a product from every entry.

#include spgemm/giant
#include spgemm/operands
#include spgemm/layout

// The work before each tile, modulo 2^32.
@group(0) @binding(7) var<storage, read_write> tile_starts: array<u32>;

// What laying a tile out costs, in products.
const TILE_WORK = THREADS;
const LEAST_SHARE = 4u * THREADS;

var<private> giant: Giant;
var<private> wanted_count: u32;

#if MASKED
fn wanted_at(index: u32) -> u32 {
    return mask_columns[giant.task.low + index];
}
#end

// Returns the tile's products.
fn lay_out_tile(tile: u32) -> u32 {
    giant = owner_of_tile(tile);
    wanted_count = giant.task.high - giant.task.low + 1u;
    lay_out(giant.task, giant.task.a_start + (tile - giant.first_tile) * THREADS + thread);
    return workgroupUniformLoad(&ends[THREADS - 1u]);
}

#if MEASURES
fn run(tile: u32) {
    let products = lay_out_tile(tile);
    if thread == 0u {
        tile_starts[tile] = products + TILE_WORK;
    }
}
#else
@group(0) @binding(8) var<storage, read_write> slots: array<atomic<u32>>;

#if ADDS
const TABLE = 2u * THREADS;
const FREE = 0xffffffffu;

// The places of sums in `slots`.
var<workgroup> keys: array<atomic<u32>, TABLE>;
var<workgroup> table: array<atomic<u32>, TABLE * SUM_WORDS>;

#for sums in table slots
fn add_to_$sums(first: u32, term: Sum) {
    var carry = 0u;
#for w in 0 1 2
    let word_$w = term[$w] + carry;
    carry = u32(word_$w < carry);
    if $w < SUM_WORDS && word_$w != 0u {
        carry = u32(atomicAdd(&$sums[first + $w], word_$w) > ~word_$w);
    }
#end
}
#end

fn is_claimed(index: u32, key: u32) -> bool {
    let found = atomicLoad(&keys[index]);
    if found != FREE {
        return found == key;
    }
    let claim = atomicCompareExchangeWeak(&keys[index], FREE, key);
    return claim.exchanged || claim.old_value == key;
}

fn take(slot: u32, value: Real) {
    let term = to_fixed_point(value, atomicLoad(&slots[slot * SLOT_WORDS]));
    let key = slot * SLOT_WORDS + 1u;
    let home = (slot * 0x9e3779b1u) >> (32u - countTrailingZeros(TABLE));
    let at_home = is_claimed(home, key);
    if at_home || is_claimed(home ^ 1u, key) {
        add_to_table((home ^ u32(!at_home)) * SUM_WORDS, term);
    } else {
        add_to_slots(key, term);
    }
}

// Empties the table. Unless it `holds_sums`, it has not been used yet.
fn flush(holds_sums: bool) {
    for (var index = thread; index < TABLE; index += THREADS) {
        let key = atomicExchange(&keys[index], FREE);
        var sum = Sum();
        for (var word = 0u; word < SUM_WORDS; word++) {
            sum[word] = atomicExchange(&table[index * SUM_WORDS + word], 0u);
        }
        if holds_sums && key != FREE {
            add_to_slots(key, sum);
        }
    }
}
#else
fn take(slot: u32, value: Real) {
    if atomicLoad(&slots[slot * SLOT_WORDS]) < exponent_of(value) {
        atomicMax(&slots[slot * SLOT_WORDS], exponent_of(value));
    }
}

fn flush(holds_sums: bool) {}
#end

fn visit(product: u32) {
    let entry = entry_of(product);
    let found = locate(entry, product);
    var index = found.y;
#if MASKED
    index = 0u;
    for (var left = wanted_count; left > 1u; left -= left / 2u) {
        index += select(0u, left / 2u, wanted_at(index + left / 2u) <= found.y);
    }
    if wanted_at(index) != found.y {
        return;
    }
#end
    var value = Real();
#if SUMS
    value = multiply(scales[entry], b_value(found.x));
#end
    take((giant.first_window - giants[p.first_giant].first_window) * WINDOW + index, value);
}

fn run(group: u32) {
    var tile = giants[p.first_giant].first_tile;
    let end_tile = giants[p.end_giant].first_tile;
    let origin = tile_starts[tile];
    let total = tile_starts[end_tile] - origin;
    let share = max(total / p.groups + 1u, LEAST_SHARE);
    let start = group * share;
    let end = min(start + share, total);
    if start >= end {
        return;
    }
    for (var left = end_tile - tile; left > 1u; left -= left / 2u) {
        tile += select(0u, left / 2u, tile_starts[tile + left / 2u] - origin <= start);
    }
    flush(false);
    for (var before = tile_starts[tile] - origin; before < end; tile++) {
        let products = lay_out_tile(tile);
        for (var product = max(start, before) - before + thread; product < min(products, end - before); product += THREADS) {
            visit(product);
        }
        workgroupBarrier();
        flush(true);
        before += products + TILE_WORK;
    }
}
#end
