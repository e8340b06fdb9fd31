//! Reads names as editors, shells and spreadsheets save them: one on each line, or a column of a table.

use std::path::Path;

use crate::Result;

const NOT_TEXT: [(&[u8], &str); 6] = [
    (b"PK\x03\x04", "a workbook or a zip archive"),
    (b"\xD0\xCF\x11\xE0", "an Office file"),
    (b"\x1F\x8B", "gzip data"),
    (b"{\\rtf", "rich text"),
    (b"%PDF", "a PDF"),
    (b"PAR1", "a Parquet file"),
];

/// A file is a table if it is named `*.csv` or `*.tsv`, its first line has two fields with a tab
/// between them, or a `column` is asked for. Blank names are left out.
pub fn read(path: &Path, column: Option<&str>) -> Result<Vec<String>> {
    let read = || -> Result<Vec<String>> {
        let text = decode(std::fs::read(path)?)?;
        let lines = || text.split(['\n', '\r']);
        let first = lines().map(str::trim).find(|line| !line.is_empty()).unwrap_or_default();
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        let is_table =
            ending == "csv" || ending == "tsv" || first.contains('\t') || column.is_some();
        let cells = match is_table {
            true => cells(&text, first, column)?,
            false => lines().map(String::from).collect(),
        };
        let tidy = cells.iter().map(|cell| cell.split_whitespace().collect::<Vec<_>>().join(" "));
        let names: Vec<_> = tidy.filter(|name| !name.is_empty()).collect();
        if names.is_empty() { Err("found no names".into()) } else { Ok(names) }
    };
    read().map_err(|error| format!("{}: {error}", path.display()).into())
}

/// UTF-8, or UTF-16 with a byte-order mark.
fn decode(bytes: Vec<u8>) -> Result<String> {
    let refuse = |found: &str| format!("found {found}; save the names as UTF-8 text or CSV");
    if let Some((_, kind)) = NOT_TEXT.iter().find(|(mark, _)| bytes.starts_with(mark)) {
        return Err(refuse(kind).into());
    }
    let text = match bytes.as_chunks() {
        (pairs @ [mark @ ([0xFF, 0xFE] | [0xFE, 0xFF]), ..], []) => {
            let unit = if mark[0] == 0xFF { u16::from_le_bytes } else { u16::from_be_bytes };
            let letters = char::decode_utf16(pairs.iter().copied().map(unit));
            letters.collect::<std::result::Result<_, _>>().map_err(|_| refuse("damaged UTF-16"))?
        }
        _ => String::from_utf8(bytes).map_err(|error| {
            let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = before.split(|&byte| byte == b'\n').count();
            refuse(&format!("another encoding, such as Windows-1252, in line {line}"))
        })?,
    };
    if text.contains('\0') {
        return Err(refuse("binary data, UTF-32, or UTF-16 without a byte-order mark").into());
    }
    Ok(text.replace('\u{FEFF}', ""))
}

/// The column titled `column`, or else `name`. A table of one column needs no title.
fn cells(text: &str, first_line: &str, column: Option<&str>) -> Result<Vec<String>> {
    let unquoted: String = first_line.split('"').step_by(2).collect();
    let delimiter = b"\t;,".iter().find(|&&mark| unquoted.contains(char::from(mark)));
    let mut table = csv::ReaderBuilder::new()
        .delimiter(*delimiter.unwrap_or(&b'\t'))
        .from_reader(text.as_bytes());
    let titles: Vec<_> = table.headers()?.iter().map(|title| title.trim().to_owned()).collect();
    let wanted = column.unwrap_or("name").to_lowercase();
    let (place, mut cells) = match titles.iter().position(|title| title.to_lowercase() == wanted) {
        Some(place) => (place, Vec::new()),
        None if titles.len() <= 1 && column.is_none() => (0, titles),
        None => {
            return Err(format!("found the columns {titles:?}; choose one with --column").into());
        }
    };
    for record in table.records() {
        cells.push(record?[place].to_owned());
    }
    Ok(cells)
}
