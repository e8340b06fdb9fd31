use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf, is_separator};

use atomic_write_file::AtomicWriteFile;

use crate::Result;
use crate::error::naming;

/// A file that appears whole or not at all.
///
/// Until [`commit`](Self::commit) the path keeps its earlier contents. A pipe, a device or an open
/// descriptor such as `/dev/stdout` cannot be replaced, so it is written as the bytes come.
#[derive(Debug)]
pub struct OutputFile {
    path: PathBuf,
    sink: Sink,
}

#[derive(Debug)]
enum Sink {
    Replacement(AtomicWriteFile),
    Stream(File),
}

impl OutputFile {
    /// Starts a file at `path`, or at the file that a symbolic link there points to.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let descriptors = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"];
        let is_descriptor = descriptors.iter().any(|prefix| path.starts_with(prefix));
        naming(path, || {
            let sink = match fs::metadata(path) {
                Ok(existing) if is_descriptor || !existing.is_file() => {
                    Sink::Stream(File::options().append(true).open(path)?)
                }
                Ok(_) => Sink::Replacement(AtomicWriteFile::open(path.canonicalize()?)?),
                Err(error) if path.to_string_lossy().ends_with(is_separator) => {
                    return Err(error.into());
                }
                Err(_) => Sink::Replacement(AtomicWriteFile::open(path)?),
            };
            Ok(Self { path: path.to_owned(), sink })
        })
    }

    /// Flushes the contents to the disk and puts them in place. Dropping instead discards them.
    pub fn commit(self) -> Result<()> {
        match self.sink {
            Sink::Replacement(file) => naming(&self.path, || Ok(file.commit()?)),
            Sink::Stream(_) => Ok(()),
        }
    }

    pub(crate) fn file(&self) -> &File {
        match &self.sink {
            Sink::Replacement(file) => file.as_file(),
            Sink::Stream(file) => file,
        }
    }

    pub(crate) fn seek(&mut self, position: u64) -> io::Result<()> {
        match &mut self.sink {
            Sink::Replacement(file) => file.seek(SeekFrom::Start(position)).map(drop),
            Sink::Stream(_) => Err(io::Error::other("found a stream, expected a regular file")),
        }
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file().flush()
    }
}
