//! Seeded fuzzing: a damaged file gives a matrix or a one-line error, and never a panic.
//!
//! `SPARSEFUSE_MUTATIONS` raises the number of cases for a long run.

mod arrays;

use std::fs;
use std::io::Cursor;
use std::path::Path;

use serde_json::json;
use sparsefuse_backend_cpu::prelude::*;
use sparsefuse_formats::safetensors::{Checkpoint, Entry, Reader};
use sparsefuse_formats::{Result, matrix_market, npz};

const INSERTIONS: [&str; 20] = [
    "0",
    "1",
    "-",
    "+",
    ".",
    "e",
    "D",
    "%",
    " ",
    "\n",
    "\r",
    "\"",
    ",",
    "\\n",
    "nan",
    "65536",
    "4294967295",
    "4294967296",
    "9223372036854775807",
    "18446744073709551615",
];

fn cases() -> u64 {
    std::env::var("SPARSEFUSE_MUTATIONS").map_or(3000, |cases| cases.parse().unwrap())
}

fn fuzz(seeds: &[&[u8]], mut read: impl FnMut(&[u8]) -> Result<()>) {
    let cases = cases();
    let mut random = fastrand::Rng::with_seed(cases);
    let mut accepted = 0;
    for _ in 0..cases {
        let mut bytes = random.choice(seeds).unwrap().to_vec();
        for _ in 0..random.usize(1..4) {
            let start = random.usize(..=bytes.len());
            let removed = start..bytes.len().min(start + random.usize(..3));
            let inserted = match random.u8(..4) {
                0 => removed.clone().map(|_| random.u8(..)).collect(),
                1 => removed.clone().map(|_| random.digit(10) as u8).collect(),
                2 => random.choice(INSERTIONS).unwrap().into(),
                _ => Vec::new(),
            };
            bytes.splice(removed, inserted);
        }
        match read(&bytes) {
            Ok(()) => accepted += 1,
            Err(error) => assert_eq!(error.to_string().lines().count(), 1, "{error}"),
        }
    }
    assert!(0 < accepted && accepted < cases, "{accepted} of {cases} were accepted");
}

#[test]
fn matrix_market() {
    let seeds: [&[u8]; 4] = [
        b"%%MatrixMarket matrix coordinate real general\n% c\n3 4 4\n3 1 1.5D0\n1 4 -2\n1 4 inf\n2 2 1e-3\n",
        b"%%MatrixMarket matrix coordinate pattern symmetric\r\n3 3 3\r\n1 1\r\n3 1\r\n3 2\r\n",
        b"%%MatrixMarket matrix array integer skew-symmetric\n3 3\n1\n0\n3\n",
        b"%%MatrixMarket matrix array real general\n2 2\n1.0\n0\n3\n4",
    ];
    fuzz(&seeds, |bytes| matrix_market::read_from::<f32>(bytes).map(drop));
}

/// Opens a file with a header of this text, and loads every tensor that it lists, in every way.
fn load_all(path: &Path, header: &[u8], data: &[u8]) -> Result<()> {
    // Some file systems flush a file that is truncated and written again.
    fs::write(path, [&(header.len() as u64).to_le_bytes(), header, data].concat()).unwrap();
    let (file, model) = (Reader::open(path), Checkpoint::open(path));
    fs::remove_file(path).unwrap();
    let (file, dev) = (file?, Cpu::new());
    let exact = file.read_sparse24::<f32>("layer");
    let model = model?;
    for Entry { spec, .. } in model.entries() {
        let (dense, packed) =
            (model.load::<f32, _>(&dev, &spec.name), model.load24(&dev, &spec.name));
        let (expanded, dense) = (dev.decompress24::<f32>(&packed?)?, dense?);
        let is_same = |(a, b): (&f32, &f32)| a == b || a.is_nan() && b.is_nan();
        assert!(expanded.memory().iter().zip(dense.memory()).all(is_same), "{spec}");
    }
    exact.map(drop)
}

#[test]
fn compressed_and_utf16_matrix_market() {
    let text =
        "%%MatrixMarket matrix coordinate real general\n99 99 2\n12 34 5.6\n78 9 10\n% end\n";
    let utf16: Vec<_> =
        format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let (mut gzip, mut bzip2) = (Vec::new(), Vec::new());
    std::io::copy(&mut flate2::read::GzEncoder::new(&utf16[..], Default::default()), &mut gzip)
        .unwrap();
    let fast = bzip2::Compression::fast();
    std::io::copy(&mut bzip2::read::BzEncoder::new(text.as_bytes(), fast), &mut bzip2).unwrap();
    fuzz(&[text.as_bytes(), &utf16, &gzip, &bzip2], |bytes| {
        matrix_market::read_from::<f64>(bytes).map(drop)
    });
}

#[test]
fn npz_archives() {
    let stored = arrays::archive(&arrays::samples()[0]);
    fuzz(&[&stored, include_bytes!("fixtures/scipy-csc.npz")], |bytes| {
        npz::read_from::<f32>(Cursor::new(bytes)).map(drop)
    });
}

/// An archive's checksums would stop nearly all damage, so this puts it in before they are made.
#[test]
fn npz_arrays() {
    const BETWEEN: u8 = 0xA5;
    let samples = arrays::samples();
    let joined = |(index, sample): (u8, &arrays::Arrays)| {
        let members = sample.iter().flat_map(|(_, array)| [&[BETWEEN], &array[..]].concat());
        [index].into_iter().chain(members).collect()
    };
    let seeds: Vec<Vec<u8>> = (0..).zip(&samples).map(joined).collect();
    fuzz(&seeds.iter().map(Vec::as_slice).collect::<Vec<_>>(), |bytes| {
        let names = samples[usize::from(bytes[0]) % samples.len()].iter().map(|(name, _)| *name);
        let members = bytes.split(|&byte| byte == BETWEEN).skip(1).map(Vec::from);
        npz::read_from::<f64>(Cursor::new(arrays::archive(&names.zip(members).collect()))).map(drop)
    });
}

#[test]
fn packed_weights() {
    let folder = tempfile::tempdir().unwrap();
    let fixture = include_bytes!("fixtures/sparse24-v1.safetensors");
    let (header, data) = fixture[8..].split_at(fixture.len() - 8 - 68);
    // The header's length is made to fit, or few mutants would reach the parser.
    fuzz(&[&[header, b"|", data].concat()], |bytes| {
        let mut parts = bytes.splitn(2, |&byte| byte == b'|');
        let [header, data] = [(); 2].map(|()| parts.next().unwrap_or_default());
        load_all(&folder.path().join("mutant.safetensors"), header, data)
    });
}

/// Damaged text seldom stays consistent, so this builds sound headers around unsound layers.
#[test]
fn packed_layers() {
    const HUGE: [i64; 6] = [-1, 1 << 31, 1 << 32, 1 << 62, i64::MAX, i64::MIN];
    let folder = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(!cases());
    fuzz(&[b""], |_| {
        let mut extent = || match random.u8(..8) {
            0 => 0,
            1 => random.choice(HUGE).unwrap(),
            _ => random.i64(1..40),
        };
        let (n, k) = (extent(), extent());
        let (dtype, size) =
            random.choice([("F32", 4), ("BF16", 2), ("F64", 8), ("I8", 1)]).unwrap();
        let (groups, mut header, mut data) = ((k as u64).div_ceil(4), json!({}), Vec::new());
        for (part, dtype, size, mut shape) in [
            ("shape", "I64", 8, [2, 1]),
            ("compressed", dtype, size, [n as u64, 2 * groups]),
            ("bitmask", "U8", 1, [n as u64, groups.div_ceil(2)]),
        ] {
            if random.u8(..16) == 0 {
                shape[random.usize(..2)] = random.u64(..40);
            }
            let (start, len) = (data.len(), shape[0].saturating_mul(shape[1]).saturating_mul(size));
            data.extend((0..len.min(1 << 14)).map(|at| match part {
                "shape" => bytemuck::bytes_of(&[n, k])[at as usize % 16],
                _ if random.u16(..512) == 0 => random.u8(..),
                "compressed" => random.u8(..) * u8::from(k % 4 == 0),
                _ => {
                    let [low, high] =
                        [(); 2].map(|()| random.choice([3, 5, 6, 9, 10, 12]).unwrap());
                    if at % shape[1] * 2 + 1 < groups { low | high << 4 } else { low }
                }
            }));
            header[format!("layer.{part}")] =
                json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
        }
        load_all(&folder.path().join("mutant.safetensors"), header.to_string().as_bytes(), &data)
    });
}

#[test]
fn checkpoint_folders() {
    let folder = tempfile::tempdir().unwrap();
    let fixture = include_bytes!("fixtures/sparse24-v1.safetensors");
    fs::write(folder.path().join("1.safetensors"), fixture).unwrap();
    let texts =
        br#"{"metadata": {"total_size": 68}, "weight_map": {"layer.shape": "1.safetensors"}}|
        {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {},
        "sparsity_config": {"format": "sparse-24-bitmask", "global_sparsity": 0.5}}}"#;
    fuzz(&[texts], |bytes| {
        let paths =
            ["model.safetensors.index.json", "config.json"].map(|name| folder.path().join(name));
        let files = || paths.iter().zip(bytes.splitn(2, |&byte| byte == b'|'));
        files().for_each(|(path, text)| fs::write(path, text).unwrap());
        let model = Checkpoint::open(&folder);
        files().for_each(|(path, _)| fs::remove_file(path).unwrap());
        model?.load24::<f32, _>(&Cpu::new(), "layer.weight").map(drop)
    });
}
