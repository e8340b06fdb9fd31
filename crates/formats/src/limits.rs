//! Bounds on what a header may claim, so that a short file cannot ask for much memory.

/// Deflate expands its input by no more than this factor.
pub(crate) const MAX_INFLATION: u64 = 1032;

/// Row offsets take eight bytes each however short the file is, so past this many rows (1 GiB) a
/// matrix needs an entry for every [`MAX_ROWS_PER_ENTRY`] of them.
const FREE_ROWS: u64 = 1 << 27;
const MAX_ROWS_PER_ENTRY: u64 = 1024;

pub(crate) fn check_rows(rows: u64, entries: u64) -> Result<(), String> {
    let most = FREE_ROWS.max(entries.saturating_mul(MAX_ROWS_PER_ENTRY));
    if rows > most {
        return Err(format!("found {rows} rows, expected at most {most} with {entries} entries"));
    }
    Ok(())
}
