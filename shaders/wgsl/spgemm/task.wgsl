// The part of one row's product that lies in columns `low` to `high`, or for
// spgemm/masked, in those entries of the mask.
struct Task {
    a_start: u32,
    a_end: u32,
    low: u32,
    high: u32,
    place: u32,
    row: u32,
}
