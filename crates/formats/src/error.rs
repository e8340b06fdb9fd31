use std::io;
use std::path::{Path, PathBuf};

/// The result of reading or writing a file.
pub type Result<T, E = FileError> = std::result::Result<T, E>;

/// Why a file could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FileError {
    /// The system refused a read or a write, or a gzip stream is damaged.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A line of a text file is wrong.
    #[error("line {line}: {cause}")]
    Line {
        /// The line at fault, counted from 1.
        line: u64,
        /// What is wrong with it.
        cause: String,
    },
    /// The file breaks its format, or lacks what was asked for.
    #[error("{}", printable(.0))]
    Format(String),
    /// The data breaks a matrix's rules, or does not fit in memory.
    #[error(transparent)]
    Matrix(#[from] sparsefuse_core::Error),
    /// Another error, with the file that it concerns.
    #[error("{}: {cause}", path.display())]
    InFile {
        /// The file.
        path: PathBuf,
        /// What went wrong.
        cause: Box<FileError>,
    },
}

impl FileError {
    /// The same error, naming `path` unless it names a file already.
    ///
    /// ```
    /// # use sparsefuse_formats::matrix_market;
    /// let error = matrix_market::read_from::<f64>(&b"no matrix"[..]).unwrap_err();
    /// assert!(error.in_file("a.mtx".as_ref()).to_string().contains("a.mtx"));
    /// ```
    #[must_use]
    pub fn in_file(self, path: &Path) -> Self {
        match self {
            Self::InFile { .. } => self,
            _ => Self::InFile { path: path.to_owned(), cause: Box::new(self) },
        }
    }
}

/// A message may quote the file, which must not break the line, steer a terminal or flood it.
fn printable(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(1000)];
    shown.replace(char::is_control, "\u{FFFD}") + if shown.len() < text.len() { "…" } else { "" }
}

/// Runs `work`, and names `path` in its error.
pub(crate) fn naming<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(|error| error.in_file(path))
}

/// Makes room for `more` values, and reports exhausted memory instead of aborting.
pub(crate) fn reserve<T>(values: &mut Vec<T>, more: usize) -> Result<()> {
    Ok(values.try_reserve(more).map_err(|_| sparsefuse_core::Error::out_of_memory::<T>(more))?)
}

/// `len` zeros whose pages stay untouched until they are used.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    Ok(bytemuck::try_zeroed_vec(len)
        .map_err(|()| sparsefuse_core::Error::out_of_memory::<T>(len))?)
}
