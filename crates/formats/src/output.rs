//! Files and folders that appear whole or not at all.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf, is_separator};
use std::process;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use atomic_write_file::AtomicWriteFile;

use crate::error::naming;
use crate::{FileError, Result};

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
    Replacement(AtomicWriteFile, WriteBehind),
    Stream(File),
}

impl Sink {
    fn replacing(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self::Replacement(AtomicWriteFile::open(path)?, WriteBehind::default()))
    }
}

/// Sends a long file to the disk while the rest is being made, so that little is left for the end.
#[derive(Debug, Default)]
struct WriteBehind {
    unsent_bytes: usize,
    sending: Option<JoinHandle<io::Result<()>>>,
}

impl WriteBehind {
    const STEP_BYTES: usize = 32 << 20;

    /// Comes before a write, so that an error means that nothing was written.
    fn admit(&mut self, file: &File, bytes: usize) -> io::Result<()> {
        let is_idle = self.sending.as_ref().is_none_or(JoinHandle::is_finished);
        if self.unsent_bytes >= Self::STEP_BYTES && is_idle {
            self.wait()?;
            let file = file.try_clone()?;
            self.sending = Some(thread::Builder::new().spawn(move || file.sync_data())?);
            self.unsent_bytes = 0;
        }
        self.unsent_bytes += bytes;
        Ok(())
    }

    /// The system reports a failed flush only once, so each outcome must be collected.
    fn wait(&mut self) -> io::Result<()> {
        let outcome = self.sending.take().map_or(Ok(Ok(())), JoinHandle::join);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl OutputFile {
    /// Starts a file at `path`, or at the file that a symbolic link there points to.
    ///
    /// ```
    /// # use {sparsefuse_formats::OutputFile, std::io::Write};
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// OutputFile::create(&path)?.write_all(b"never committed")?;
    /// assert!(!path.exists());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let descriptors = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"];
        let is_descriptor = descriptors.iter().any(|prefix| path.starts_with(prefix));
        naming(path, || {
            let sink = match fs::metadata(path) {
                Ok(existing) if is_descriptor || !existing.is_file() => {
                    Sink::Stream(File::options().append(true).open(path)?)
                }
                Ok(_) => Sink::replacing(path.canonicalize()?)?,
                Err(error) if path.to_string_lossy().ends_with(is_separator) => {
                    return Err(error.into());
                }
                Err(_) => Sink::replacing(path)?,
            };
            Ok(Self { path: path.to_owned(), sink })
        })
    }

    /// Flushes the contents to the disk and puts them in place. Dropping instead discards them.
    ///
    /// ```
    /// # use {sparsefuse_formats::OutputFile, std::io::Write};
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("file");
    /// let mut file = OutputFile::create(&path)?;
    /// file.write_all(b"whole")?;
    /// file.commit()?;
    /// assert_eq!(std::fs::read(&path)?, b"whole");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn commit(self) -> Result<()> {
        match self.sink {
            Sink::Replacement(file, mut behind) => {
                naming(&self.path, || Ok(behind.wait().and_then(|()| file.commit())?))
            }
            Sink::Stream(_) => Ok(()),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn file(&self) -> &File {
        match &self.sink {
            Sink::Replacement(file, _) => file.as_file(),
            Sink::Stream(file) => file,
        }
    }

    pub(crate) fn seek(&mut self, position: u64) -> io::Result<()> {
        match &mut self.sink {
            Sink::Replacement(file, _) => file.seek(SeekFrom::Start(position)).map(drop),
            Sink::Stream(_) => Err(io::Error::other("found a stream, expected a regular file")),
        }
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Sink::Replacement(file, behind) = &mut self.sink {
            behind.admit(file.as_file(), bytes.len())?;
        }
        self.file().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file().flush()
    }
}

/// A new folder that appears with all of its files or not at all.
///
/// Its files are made beside it, without names where the system allows, and are gathered only once
/// all are on the disk. It never replaces a folder that holds anything.
#[derive(Debug)]
pub(crate) struct OutputFolder {
    path: PathBuf,
    /// `path` with its links followed.
    target: PathBuf,
    /// Where the files are gathered. Until then, each waits under this path and its number.
    staging: PathBuf,
    names: Vec<String>,
}

impl OutputFolder {
    pub fn create(path: &Path) -> Result<Self> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        naming(path, || {
            let target = if path.exists() {
                if fs::read_dir(path)?.next().is_some() {
                    let cause = "found a folder with files in it, expected a new or empty one";
                    return Err(FileError::Format(cause.into()));
                }
                path.canonicalize()?
            } else {
                path.components().collect()
            };
            let number = MADE.fetch_add(1, Ordering::Relaxed);
            let staging = target.with_file_name(format!(".sparsefuse-{}-{number}", process::id()));
            Ok(Self { path: path.to_owned(), target, staging, names: Vec::new() })
        })
    }

    /// Starts a file, which must be handed to [`commit`](Self::commit).
    pub fn file(&mut self, name: &str) -> Result<OutputFile> {
        let sink = naming(&self.path, || Ok(Sink::replacing(self.waiting(self.names.len()))?))?;
        self.names.push(name.into());
        Ok(OutputFile { path: self.path.join(name), sink })
    }

    fn waiting(&self, number: usize) -> PathBuf {
        self.staging.with_extension(number.to_string())
    }

    pub fn commit(self, files: Vec<OutputFile>) -> Result<()> {
        // The slow part comes first, while an interrupt still leaves nothing behind.
        files.iter().try_for_each(|file| naming(&file.path, || Ok(file.file().sync_all()?)))?;
        files.into_iter().try_for_each(OutputFile::commit)?;
        naming(&self.path, || {
            fs::create_dir(&self.staging)?;
            for (number, name) in self.names.iter().enumerate() {
                fs::rename(self.waiting(number), self.staging.join(name))?;
            }
            #[cfg(unix)]
            File::open(&self.staging)?.sync_all()?;
            Ok(fs::rename(&self.staging, &self.target)?)
        })
    }
}

impl Drop for OutputFolder {
    fn drop(&mut self) {
        // These exist only after a commit that failed, whose own error is the one to report.
        (0..self.names.len()).for_each(|number| _ = fs::remove_file(self.waiting(number)));
        _ = fs::remove_dir_all(&self.staging);
    }
}
