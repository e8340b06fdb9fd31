// Short rows: one thread merges up to MERGE_WAYS sorted rows of B, with their heads in registers.
// To write, each thread stages STAGED entries at a time, and neighbouring threads then store
// neighbouring entries.

#include spgemm/accumulator

struct Way {
    at: u32,
    end: u32,
    column: u32,
    scale: Real,
}

var<private> ways: array<Way, MERGE_WAYS>;

fn head(way: Way) -> u32 {
    var column = NO_COLUMN;
    if way.at < way.end {
        column = b_columns[way.at];
    }
    return column;
}

fn open(task: Task) {
#for w in MERGE_WAYS
    if task.a_start + $w < task.a_end {
        let inner = a_columns[task.a_start + $w];
        ways[$w] = Way(b_offsets[inner].x, b_offsets[inner + 1u].x, 0u, a_value(task.a_start + $w));
    }
#end
#for w in MERGE_WAYS
    ways[$w].column = head(ways[$w]);
#end
}

fn least_column() -> u32 {
    var column = NO_COLUMN;
#for w in MERGE_WAYS
    column = min(column, ways[$w].column);
#end
    return column;
}

// Sums the products in `column` and moves past them. All the loads start before any is used.
fn take(column: u32) -> Real {
#for w in MERGE_WAYS
    let hit_$w = ways[$w].column == column;
    var value_$w = Real();
    if hit_$w {
        value_$w = b_value(ways[$w].at);
        ways[$w].at++;
        ways[$w].column = head(ways[$w]);
    }
#end
    var sum = EMPTY_SUM;
#for w in MERGE_WAYS
    sum = select(sum, multiply_add(ways[$w].scale, value_$w, sum), hit_$w);
#end
    return sum;
}

fn task_of(group: u32) -> Task {
    var task = tasks[p.first_task + min(group * THREADS + thread, p.tasks - 1u)];
    if group * THREADS + thread >= p.tasks || is_skipped(task) {
        task.a_end = task.a_start;
    }
    return task;
}

#if STAGED
// The padding keeps the threads' entries in different banks.
var<workgroup> staged_columns: array<array<u32, STAGED + 1u>, THREADS>;
var<workgroup> staged_sums: array<array<Real, STAGED + 1u>, THREADS>;
// Each thread's first place and count.
var<workgroup> staged_places: array<vec2<u32>, THREADS>;
var<workgroup> unfinished: atomic<u32>;

fn run(group: u32) {
    var task = task_of(group);
    open(task);
    atomicStore(&unfinished, 0u);
    var column = least_column();
    for (var pass_number = 1u;; pass_number++) {
        workgroupBarrier();
        var count = 0u;
        while column != NO_COLUMN && count < STAGED {
            let sum = take(column);
            staged_columns[thread][count] = column;
            staged_sums[thread][count] = sum;
            count += u32(is_kept(task, column, sum));
            column = least_column();
        }
        staged_places[thread] = vec2(task.place, count);
        task.place += count;
        if column != NO_COLUMN {
            atomicStore(&unfinished, pass_number);
        }
        workgroupBarrier();
        for (var owner = thread / STAGED; owner < THREADS; owner += THREADS / STAGED) {
            let slot = thread % STAGED;
            if slot < staged_places[owner].y {
                emit(staged_places[owner].x + slot, staged_columns[owner][slot], staged_sums[owner][slot]);
            }
        }
        if atomicLoad(&unfinished) != pass_number {
            break;
        }
    }
}
#else
fn run(group: u32) {
    let task = task_of(group);
    if task.a_start == task.a_end {
        return;
    }
    open(task);
    var count = 0u;
    for (var column = least_column(); column != NO_COLUMN; column = least_column()) {
        let sum = take(column);
        if is_kept(task, column, sum) {
            emit(task.place + count, column, sum);
            count++;
        }
    }
    report(task, count);
}
#end
