//! Reads a file's JSON header in memory that a lie cannot inflate.
//!
//! The safetensors crate's own parser first builds a tree of sixteen times the text's size.

use std::fmt;
use std::fs::File;
use std::io::Read;

use ::safetensors::tensor::{Metadata as Checked, TensorInfo};
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{MAX_ENTRIES, MAX_HEADER, Metadata, StoredType, TensorSpec};
use crate::error::zeroed;
use crate::{FileError, Result};

const MAX_RANK: usize = 32;

/// The free-form strings, and the tensors in the order of their data, each with its file offset.
pub(super) fn read(mut file: &File) -> Result<(Metadata, Vec<(TensorSpec, u64)>)> {
    let refuse =
        |cause: String| FileError::Format(format!("not a valid safetensors file: {cause}"));
    let file_len = file.metadata()?.len();
    let Some(room) = file_len.checked_sub(8) else {
        return Err(refuse(format!("it has {file_len} bytes")));
    };
    let mut header_len = [0; 8];
    file.read_exact(&mut header_len)?;
    let header_len = u64::from_le_bytes(header_len);
    let limit = room.min(MAX_HEADER);
    if header_len > limit {
        return Err(refuse(format!("it claims a header of {header_len} bytes, past {limit}")));
    }
    let mut json = zeroed::<u8>(header_len as usize)?;
    file.read_exact(&mut json)?;
    let Header { metadata, mut tensors } =
        serde_json::from_slice(&json).map_err(|error| refuse(error.to_string()))?;

    let ends = tensors.iter().map(|(_, info)| info.data_offsets.1 as u64);
    let (found, declared) = (room - header_len, ends.max().unwrap_or(0));
    if found != declared {
        return Err(refuse(format!("found {found} bytes of data, expected {declared}")));
    }
    tensors.sort_by(|(a, left), (b, right)| (left.data_offsets, a).cmp(&(right.data_offsets, b)));
    Checked::new(None, tensors.clone()).map_err(|error| refuse(error.to_string()))?;
    let place = |(name, TensorInfo { dtype, shape, data_offsets })| {
        (TensorSpec { name, stored_type: dtype, shape }, 8 + header_len + data_offsets.0 as u64)
    };
    Ok((metadata.0.into_iter().collect(), tensors.into_iter().map(place).collect()))
}

#[derive(Default)]
struct Header {
    metadata: Strings,
    tensors: Vec<(String, TensorInfo)>,
}

/// A JSON object whose values are strings.
#[derive(Default)]
pub(super) struct Strings(pub Vec<(String, String)>);

#[derive(Deserialize)]
struct Info {
    dtype: StoredType,
    shape: Extents,
    data_offsets: (usize, usize),
}

#[derive(Default)]
struct Extents(Vec<usize>);

/// Calls `read_value` with each key of an object that has at most [`MAX_ENTRIES`].
fn for_each_key<'de, A: MapAccess<'de>>(
    mut object: A,
    mut read_value: impl FnMut(String, &mut A) -> Result<(), A::Error>,
) -> Result<(), A::Error> {
    for _ in 0..=MAX_ENTRIES {
        let Some(key) = object.next_key()? else { return Ok(()) };
        read_value(key, &mut object)?;
    }
    Err(Error::custom(format_args!("more than {MAX_ENTRIES} entries")))
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, object: A) -> Result<Self, A::Error> {
        for_each_key(object, |name, object| {
            if name == "__metadata__" {
                self.metadata = object.next_value::<Option<_>>()?.unwrap_or_default();
            } else {
                let Info { dtype, shape, data_offsets } = object.next_value()?;
                self.tensors.push((name, TensorInfo { dtype, shape: shape.0, data_offsets }));
            }
            Ok(())
        })?;
        Ok(self)
    }
}

impl<'de> Visitor<'de> for Strings {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of strings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, object: A) -> Result<Self, A::Error> {
        for_each_key(object, |key, object| {
            object.next_value().map(|value| self.0.push((key, value)))
        })?;
        Ok(self)
    }
}

impl<'de> Visitor<'de> for Extents {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of extents")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(extent) = list.next_element()? {
            if self.0.len() == MAX_RANK {
                return Err(Error::custom(format_args!("more than {MAX_RANK} dimensions")));
            }
            self.0.push(extent);
        }
        Ok(self)
    }
}

macro_rules! deserialize_by_visiting {
    ($($type:ty),*) => {$(
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
                json.deserialize_any(Self::default())
            }
        }
    )*};
}
deserialize_by_visiting!(Header, Strings, Extents);
