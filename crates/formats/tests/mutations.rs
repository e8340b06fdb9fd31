//! Seeded fuzzing: a damaged file gives a matrix or a one-line error, and never a panic.
//!
//! `SPARSEFUSE_MUTATIONS` raises the number of cases for a long run.

use sparsefuse_formats::safetensors::Reader;
use sparsefuse_formats::{Result, matrix_market};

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

fn fuzz(seeds: &[&[u8]], mut read: impl FnMut(&[u8]) -> Result<()>) {
    let cases = std::env::var("SPARSEFUSE_MUTATIONS").map_or(3000, |cases| cases.parse().unwrap());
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

#[test]
fn packed_weights() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mutant.safetensors");
    fuzz(&[include_bytes!("fixtures/sparse24-v1.safetensors")], |bytes| {
        // Some file systems flush a file that is truncated and written again.
        std::fs::write(&path, bytes).unwrap();
        let file = Reader::open(&path);
        std::fs::remove_file(&path).unwrap();
        file?.read_sparse24::<f32>("layer").map(drop)
    });
}
