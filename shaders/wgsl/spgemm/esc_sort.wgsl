// One pass of a stable merge sort: WAYS sorted runs of `p.width` items become one. An item's place is
// its place in its own run plus its rank in each of the others.

#include common/entry
#include common/element
#include spgemm/esc_item

struct Params {
    groups: u32,
    count: u32,
    width: u32,
}

@group(0) @binding(1) var<storage, read> items: array<Item>;
@group(0) @binding(2) var<storage, read_write> merged: array<Item>;

// Ties go to the earlier run.
fn precedes(other: u32, index: u32, mine: vec2<u32>) -> bool {
    let theirs = key(items[other]);
    return select(exceeds(mine, theirs), !exceeds(theirs, mine), other < index);
}

fn rank(start: u32, index: u32, mine: vec2<u32>) -> u32 {
    var low = start;
    var high = min(start + p.width, p.count);
    // Rows are already in order, so in late passes most runs lie wholly to one side.
    if low >= high || !precedes(low, index, mine) {
        return 0u;
    }
    if precedes(high - 1u, index, mine) {
        return high - start;
    }
    while low < high {
        let middle = (low + high) / 2u;
        if precedes(middle, index, mine) { low = middle + 1u; } else { high = middle; }
    }
    return low - start;
}

fn run(group: u32) {
    let index = group * THREADS + thread;
    if index >= p.count {
        return;
    }
    let item = items[index];
    let first = index - index % (WAYS * p.width);
    var place = first + index % p.width;
    for (var way = 1u; way < WAYS; way++) {
        place += rank(first + (index / p.width + way) % WAYS * p.width, index, key(item));
    }
    merged[place] = item;
}
