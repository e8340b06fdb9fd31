//! The banner and the size line.

use super::text::quoted;
use crate::limits::check_rows;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Coordinate,
    Array,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Field {
    Real,
    Integer,
    Pattern,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Symmetry {
    General,
    Symmetric,
    Skew,
}

#[derive(Clone, Copy)]
pub(super) struct Banner {
    pub form: Form,
    pub field: Field,
    pub symmetry: Symmetry,
}

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub banner: Banner,
    pub shape: [u32; 2],
    /// How many entry lines follow.
    pub entries: u64,
}

fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

fn choose<T: Copy>(word: Option<&[u8]>, choices: &[(&str, T)]) -> Result<T, String> {
    let word = word.unwrap_or_default();
    let chosen = choices.iter().find(|(name, _)| word.eq_ignore_ascii_case(name.as_bytes()));
    chosen.map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        format!("found {} in the banner, expected {}", quoted(word), names.join(" or "))
    })
}

impl Banner {
    pub fn parse(line: &[u8]) -> Result<Self, String> {
        let mut words = words(line);
        let marker = words.next().unwrap_or_default();
        if !["%%MatrixMarket", "%MatrixMarket"]
            .iter()
            .any(|known| marker.eq_ignore_ascii_case(known.as_bytes()))
        {
            return Err(format!("found {}, expected the banner %%MatrixMarket", quoted(marker)));
        }
        choose(words.next(), &[("matrix", ())])?;
        let forms = [("coordinate", Form::Coordinate), ("array", Form::Array)];
        let fields = [
            ("real", Field::Real),
            ("double", Field::Real),
            ("integer", Field::Integer),
            ("unsigned-integer", Field::Integer),
            ("pattern", Field::Pattern),
        ];
        let symmetries = [
            ("general", Symmetry::General),
            ("symmetric", Symmetry::Symmetric),
            ("skew-symmetric", Symmetry::Skew),
            ("hermitian", Symmetry::Symmetric),
        ];
        let form = choose(words.next(), &forms)?;
        let field = choose(words.next(), &fields)?;
        if (form, field) == (Form::Array, Field::Pattern) {
            return Err("found a pattern in array form, expected coordinate form".into());
        }
        Ok(Self { form, field, symmetry: choose(words.next(), &symmetries)? })
    }

    /// Reads the size line of a file that holds at most `capacity` bytes of text.
    pub fn with_size(self, line: &[u8], capacity: u64) -> Result<Header, String> {
        let mut words = words(line).take_while(|word| !word.starts_with(b"%"));
        let mut count = |what: &str, limit: u64| {
            let word = words.next().unwrap_or_default();
            let count = str::from_utf8(word).ok().and_then(|word| word.parse::<u64>().ok());
            count.filter(|&count| count <= limit).ok_or_else(|| {
                format!("found {}, expected a number of {what} from 0 to {limit}", quoted(word))
            })
        };
        let (rows, columns) = (count("rows", u32::MAX.into())?, count("columns", u32::MAX.into())?);
        if self.symmetry != Symmetry::General && rows != columns {
            return Err(format!("found {rows} × {columns}, expected a square for this symmetry"));
        }
        let entries = match (self.form, self.symmetry) {
            (Form::Coordinate, _) => count("entries", u64::MAX)?,
            (Form::Array, Symmetry::General) => rows * columns,
            (Form::Array, Symmetry::Symmetric) => rows * (rows + 1) / 2,
            (Form::Array, Symmetry::Skew) => rows * rows.saturating_sub(1) / 2,
        };
        if let Some(extra) = words.next() {
            return Err(format!("found {}, expected the end of the size line", quoted(extra)));
        }
        if entries > capacity / 2 {
            return Err(format!(
                "the header claims {entries} entries, more than the file can hold"
            ));
        }
        check_rows(rows, entries)?;
        Ok(Header { banner: self, shape: [rows as u32, columns as u32], entries })
    }
}
