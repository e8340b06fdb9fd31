// After counting: adds up each row's windows and the whole panel, and bins the rows again, now that
// their sizes are known. A thread takes one row.

#include common/entry
#include spgemm/bins

struct Params {
    groups: u32,
    rows: u32,
    // With a filter, a row's count says nothing of the table that it needs.
    filtered: u32,
}

// One for each row, one spare for the total, and then one for each window.
@group(0) @binding(3) var<storage, read_write> counts: array<u32>;

var<workgroup> entries: array<atomic<u32>, 2>;

fn settle(index: u32) -> Row {
    var row = rows[index];
    var count = counts[index];
    if row.bin == WIDE_BIN {
        count = 0u;
        for (var window = 0u; window < task_count(row); window++) {
            count += counts[p.rows + 1u + row.first_window + window];
        }
    } else if row.bin >= HASH_BIN && count == OVERFLOWED {
        row.bin = ESC_BIN;
        count = 0u;
    } else if row.bin >= HASH_BIN && p.filtered == 0u {
        row.bin = hash_bin(count);
    }
    rows[index].bin = row.bin;
    counts[index] = count;
    if atomicAdd(&entries[0], count) > ~count {
        atomicAdd(&entries[1], 1u);
    }
    return row;
}

fn run(group: u32) {
    if thread < 2u {
        atomicStore(&entries[thread], 0u);
    }
    workgroupBarrier();
    var row = Row();
    if group * THREADS + thread < p.rows {
        row = settle(group * THREADS + thread);
    }
    enrol(row);
    if thread == 0u {
        let low = atomicLoad(&entries[0]);
        let carry = u32(atomicAdd(&summary.entries[0], low) > ~low);
        atomicAdd(&summary.entries[1], atomicLoad(&entries[1]) + carry);
    }
}
