// A prefix sum across the workgroup. Every thread must call it; it is also a barrier.

struct Prefix {
    before: u32,
    total: u32,
}

// No subgroup has fewer than four threads.
var<workgroup> team_sums: array<u32, THREADS / (1u + 3u * SUBGROUPS)>;

fn team_prefix(value: u32) -> Prefix {
#if SUBGROUPS
    var prefix = Prefix(subgroupExclusiveAdd(value), subgroupAdd(value));
    workgroupBarrier();
    if subgroups > 1u {
        team_sums[subgroup] = prefix.total;
        workgroupBarrier();
        prefix.total = 0u;
        for (var other = 0u; other < subgroups; other++) {
            prefix.before += select(0u, team_sums[other], other < subgroup);
            prefix.total += team_sums[other];
        }
    }
    return prefix;
#else
    var sum = value;
    for (var reach = 1u; reach < THREADS; reach *= 4u) {
        workgroupBarrier();
        team_sums[thread] = sum;
        workgroupBarrier();
#for i in 1 2 3
        if thread >= $i * reach { sum += team_sums[thread - $i * reach]; }
#end
    }
    workgroupBarrier();
    team_sums[thread] = sum;
    workgroupBarrier();
    return Prefix(sum - value, team_sums[THREADS - 1u]);
#end
}
