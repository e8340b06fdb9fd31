// The part of one row's product that lies in columns `low` to `high`.
struct Task {
    a_start: u32,
    a_end: u32,
    low: u32,
    high: u32,
    place: u32,
    row: u32,
}
