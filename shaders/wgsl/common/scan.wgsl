// An exclusive prefix sum in place, in two dispatches. With TOTALS, each workgroup sums its block.
// Without, it adds up the totals before its block and scans the block.

#include common/entry
#include common/team

struct Params {
    groups: u32,
    len: u32,
}

@group(0) @binding(1) var<storage, read_write> values: array<u32>;
@group(0) @binding(2) var<storage, read_write> totals: array<u32>;

fn run(group: u32) {
    let first = (group * THREADS + thread) * PER_THREAD;
    var before: array<u32, PER_THREAD>;
    var sum = 0u;
#for i in PER_THREAD
    before[$i] = sum;
    if first + $i < p.len { sum += values[first + $i]; }
#end
    let prefix = team_prefix(sum);
#if TOTALS
    if thread == 0u {
        totals[group] = prefix.total;
    }
#else
    var earlier = 0u;
    for (var block = thread; block < group; block += THREADS) {
        earlier += totals[block];
    }
    let start = team_prefix(earlier).total + prefix.before;
#for i in PER_THREAD
    if first + $i < p.len { values[first + $i] = start + before[$i]; }
#end
#end
}
