//! The arrays of a zip archive, converted as they are inflated.

use std::io::{Read, Seek, SeekFrom};

use sparsefuse_core::{Element, f16};
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::header::Header;
use crate::error::reserve;
use crate::limits::MAX_INFLATION;
use crate::{FileError, Result};

/// Elements that are converted at a time.
const PIECE: usize = 8 << 10;

pub(super) trait Source: Read + Seek {}
impl<S: Read + Seek> Source for S {}

pub(super) struct Archive<'a> {
    zip: ZipArchive<&'a mut dyn Source>,
    stored_len: u64,
}

/// An array's elements in the order of the file.
pub(super) struct Array<E> {
    pub header: Header,
    pub elements: Vec<E>,
}

impl<E: Copy> Array<E> {
    /// The element at `index`, which is within the shape.
    pub fn at<const N: usize>(&self, index: [usize; N]) -> E {
        let axes = index.into_iter().zip(&self.header.shape);
        let step = |place, (index, extent)| place * extent + index;
        let is_fortran = self.header.is_fortran;
        self.elements[if is_fortran { axes.rev().fold(0, step) } else { axes.fold(0, step) }]
    }
}

pub(super) fn damaged(error: ZipError) -> FileError {
    match error {
        ZipError::Io(error) => error.into(),
        _ => FileError::Format(format!("{error}; expected a whole .npz file")),
    }
}

impl<'a> Archive<'a> {
    pub fn new(source: &'a mut dyn Source) -> Result<Self> {
        let stored_len = source.seek(SeekFrom::End(0))?;
        Ok(Self { zip: ZipArchive::new(source).map_err(damaged)?, stored_len })
    }

    pub fn has(&self, name: &str) -> bool {
        self.zip.index_for_name(&format!("{name}.npy")).is_some()
    }

    /// A short ASCII string, stored as bytes or as UTF-32.
    pub fn word(&mut self, name: &str) -> Result<String> {
        let word = self.read(name, 0, |header, bytes, letters| {
            let is_text = matches!(header.kind, 'S' | 'U');
            letters.extend(bytes.iter().filter(|&&byte| byte != 0).map(|&byte| char::from(byte)));
            if is_text { Ok(()) } else { Err(wrong_type(header, "text")) }
        })?;
        Ok(word.elements.into_iter().take(32).collect())
    }

    /// Integers of any width, each of which must fit an `I`.
    pub fn indices<I: TryFrom<i128> + Default>(
        &mut self,
        name: &str,
        axes: usize,
    ) -> Result<Array<I>> {
        self.read(name, axes, |header, bytes, indices| {
            let mut misfit = None;
            let convert = |index: i128| {
                I::try_from(index).unwrap_or_else(|_| {
                    misfit = Some(index);
                    I::default()
                })
            };
            extend_with_integers(indices, header, bytes, convert)
                .ok_or_else(|| wrong_type(header, "integers"))?;
            misfit.map_or(Ok(()), |index| Err(format!("found {index}, which is out of range")))
        })
    }

    /// Bools, integers or floats, rounded to f64 and then to `T`.
    pub fn values<T: Element>(&mut self, name: &str, axes: usize) -> Result<Array<T>> {
        self.read(name, axes, |header, bytes, values| {
            match (header.kind, header.size) {
                ('b', 1) => extend(values, bytes, |[byte]| T::from_f64((byte != 0).into())),
                ('f', 2) => extend(values, bytes, |x| T::from_f64(f16::from_le_bytes(x).into())),
                ('f', 4) => extend(values, bytes, |x| T::from_f64(f32::from_le_bytes(x).into())),
                ('f', 8) => extend(values, bytes, |x| T::from_f64(f64::from_le_bytes(x))),
                _ => extend_with_integers(values, header, bytes, |x| T::from_f64(x as f64))
                    .ok_or_else(|| wrong_type(header, "bools, integers or floats of up to 8"))?,
            }
            Ok(())
        })
    }

    /// Reads an array of `axes` dimensions. `convert` gets whole little-endian elements.
    fn read<E>(
        &mut self,
        name: &str,
        axes: usize,
        convert: impl Fn(&Header, &[u8], &mut Vec<E>) -> Result<(), String>,
    ) -> Result<Array<E>> {
        if !self.has(name) {
            let cause = format!("found no array `{name}`, expected a file from SciPy's save_npz");
            return Err(FileError::Format(cause));
        }
        let mut read = || {
            let mut member = self.zip.by_name(&format!("{name}.npy")).map_err(damaged)?;
            let header = Header::read(&mut member)?;
            if header.shape.len() != axes {
                let cause = format!("found shape {:?}, expected {axes} axes", header.shape);
                return Err(FileError::Format(cause));
            }
            let is_stored = member.compression() == CompressionMethod::Stored;
            let most = self.stored_len.saturating_mul(if is_stored { 1 } else { MAX_INFLATION });
            let len = header.len();
            if len.saturating_mul(header.size) as u64 > member.size().min(most) {
                let cause = format!("the header claims {len} elements, more than the file holds");
                return Err(FileError::Format(cause));
            }
            let (mut elements, mut bytes) = (Vec::new(), Vec::new());
            convert(&header, &[], &mut elements).map_err(FileError::Format)?;
            reserve(&mut elements, len)?;
            for start in (0..len).step_by(PIECE) {
                bytes.resize(PIECE.min(len - start) * header.size, 0);
                member.read_exact(&mut bytes)?;
                if header.is_big_endian && header.kind != 'S' && header.kind != 'U' {
                    bytes.chunks_mut(header.size).for_each(<[u8]>::reverse);
                }
                convert(&header, &bytes, &mut elements).map_err(FileError::Format)?;
            }
            // Reaching the end is what compares the checksum.
            match member.read(&mut [0])? {
                0 => Ok(Array { header, elements }),
                _ => Err(FileError::Format(format!("found more than its {len} elements"))),
            }
        };
        read().map_err(|error| match error {
            FileError::Matrix(_) => error,
            _ => FileError::Format(format!("array `{name}`: {error}")),
        })
    }
}

fn wrong_type(header: &Header, expected: &str) -> String {
    let kind = match header.kind {
        'c' => "complex numbers",
        'f' => "floats",
        'b' | 'i' | 'u' => "integers",
        _ => "elements",
    };
    format!("found {kind} of {} bytes, expected {expected}", header.size)
}

fn extend<E, const N: usize>(to: &mut Vec<E>, bytes: &[u8], convert: impl FnMut([u8; N]) -> E) {
    to.extend(bytes.as_chunks().0.iter().copied().map(convert));
}

/// `None` if the elements are not integers.
fn extend_with_integers<E>(
    to: &mut Vec<E>,
    header: &Header,
    bytes: &[u8],
    mut convert: impl FnMut(i128) -> E,
) -> Option<()> {
    macro_rules! of_types {
        ($($kind:literal $type:ty),*) => {
            match (header.kind, header.size) {
                $(($kind, size) if size == size_of::<$type>() => {
                    extend(to, bytes, |bytes| convert(<$type>::from_le_bytes(bytes).into()))
                })*
                _ => return None,
            }
        };
    }
    of_types!('i' i8, 'i' i16, 'i' i32, 'i' i64, 'u' u8, 'u' u16, 'u' u32, 'u' u64);
    Some(())
}
