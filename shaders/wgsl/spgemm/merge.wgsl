// Short rows: one thread merges up to MERGE_WAYS sorted rows of B, with their heads in registers.

#include spgemm/accumulator

struct Way {
    at: u32,
    end: u32,
    column: u32,
    scale: Real,
}

fn head(way: Way) -> u32 {
    var column = NO_COLUMN;
    if way.at < way.end {
        column = b_columns[way.at];
    }
    return column;
}

fn run(group: u32) {
    if group * THREADS + thread >= p.tasks {
        return;
    }
    let task = tasks[p.first_task + group * THREADS + thread];
    if is_skipped(task) {
        return;
    }
#for w in MERGE_WAYS
    var way_$w = Way();
    if task.a_start + $w < task.a_end {
        let inner = a_columns[task.a_start + $w];
        way_$w = Way(b_offsets[inner].x, b_offsets[inner + 1u].x, 0u, a_value(task.a_start + $w));
    }
#end
#for w in MERGE_WAYS
    way_$w.column = head(way_$w);
#end
    var count = 0u;
    var sum = Real();
    loop {
        var column = NO_COLUMN;
#for w in MERGE_WAYS
        column = min(column, way_$w.column);
#end
        if column == NO_COLUMN {
            break;
        }
#if M2
        var at = 0u;
        var entry = 0u;
#for w in 7 6 5 4 3 2 1 0
        if way_$w.column == column { at = way_$w.at; entry = $w; }
#end
        sum = fma(a_value(task.a_start + entry), b_value(at), sum);
        let following = b_columns[at + 1u];
        var again = false;
#for w in MERGE_WAYS
        if entry == $w { way_$w.at++; way_$w.column = select(NO_COLUMN, following, way_$w.at < way_$w.end); }
        again |= way_$w.column == column;
#end
        if !again {
            if is_kept(task, column, sum) { emit(task.place + count, column, sum); count++; }
            sum = Real();
        }
#else
        // All the loads start before any is used.
#for w in MERGE_WAYS
        let hit_$w = way_$w.column == column;
        var value_$w = Real();
        if hit_$w {
            value_$w = b_value(way_$w.at);
            way_$w.at++;
            way_$w.column = head(way_$w);
        }
#end
        sum = Real();
#for w in MERGE_WAYS
        sum = select(sum, fma(way_$w.scale, value_$w, sum), hit_$w);
#end
        if is_kept(task, column, sum) {
            emit(task.place + count, column, sum);
            count++;
        }
#end
    }
    report(task, count);
}
