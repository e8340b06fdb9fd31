use std::ffi::OsString;

use super::*;

fn dense_rows(matrix: &CsrMatrix<f32>) -> Vec<Vec<f32>> {
    let row = |&[start, end]: &[u64; 2]| {
        let mut row = vec![0.0; matrix.shape()[1]];
        (start as usize..end as usize)
            .for_each(|at| row[matrix.columns()[at] as usize] = matrix.values()[at]);
        row
    };
    matrix.offsets().array_windows().map(row).collect()
}

#[test]
fn matches_are_the_best_of_all_pairs_in_order() {
    let (all, dev) = (made_up::names(300), AnyDevice::auto().unwrap());
    // So little memory makes many blocks.
    let search = Search { top: 3, above: 0.15, memory: 20_000 };
    for (names, candidates) in [(&all[..], None), (&all[..100], Some(&all[90..]))] {
        let vectors = tf_idf::vectors([names, candidates.unwrap_or_default()]).unwrap();
        let [left, right] = vectors.each_ref().map(dense_rows);
        let (others, mut seen) = (if candidates.is_some() { &right } else { &left }, 0);
        let check = |name: usize, matches: &[(u32, f32)]| {
            let cosine = |other: usize| {
                left[name].iter().zip(&others[other]).map(|(x, y)| x * y).sum::<f32>()
            };
            let allowed = (0..others.len()).filter(|&other| candidates.is_some() || other != name);
            let mut best: Vec<_> = allowed.map(cosine).filter(|&cosine| cosine > 0.15).collect();
            best.sort_by(|a, b| b.total_cmp(a));
            assert_eq!((name, matches.len()), (seen, best.len().min(3)));
            for (&(other, found), best) in matches.iter().zip(best) {
                assert!(
                    (found - best).abs() < 1e-5 && (found - cosine(other as usize)).abs() < 1e-5
                );
            }
            seen += 1;
            Ok(())
        };
        similar(&dev, names, candidates, &search, check).unwrap();
        assert_eq!(seen, names.len());
    }
}

/// The output for a file of these bytes, or the error.
fn run_on(name: &str, bytes: impl AsRef<[u8]>, options: &[&str]) -> String {
    let (folder, mut out) = (tempfile::tempdir().unwrap(), Vec::new());
    let path = folder.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    let args = options.iter().map(OsString::from).chain([path.into()]).collect();
    match run(pico_args::Arguments::from_vec(args), &mut out) {
        Ok(()) => String::from_utf8(out).unwrap(),
        Err(error) => error.to_string(),
    }
}

const LIST: &str = "Müller, Söhne\n東京電力\nMULLER SOHNE\n---\n";

#[test]
fn every_way_to_save_a_list_gives_the_same_matches() {
    let expected = "name\trank\tcosine\tmatch\n\
        Müller, Söhne\t1\t1.000\tMULLER SOHNE\nMULLER SOHNE\t1\t1.000\tMüller, Söhne\n";
    let utf16 = |to_bytes: fn(u16) -> [u8; 2]| {
        format!("\u{FEFF}{LIST}").encode_utf16().flat_map(to_bytes).collect()
    };
    let table = "id,Name\r\n1,\"Müller,\nSöhne\"\r\n2,\r\n3,MULLER SOHNE\r\n";
    let files: [(&str, Vec<u8>); 10] = [
        ("a.txt", LIST.into()),
        ("a.txt", format!("\u{FEFF}{}", LIST.replace('\n', " \r\n\r\n")).into()),
        ("a.txt", LIST.trim().replace('\n', "\r").into()),
        ("a.txt", utf16(u16::to_le_bytes)),
        ("a.txt", utf16(u16::to_be_bytes)),
        ("a.txt", "name\tcity\nMüller, Söhne\tUlm\nMULLER SOHNE\tUlm\n".into()),
        ("a.CSV", table.into()),
        ("a.csv", "id;name\n1;Müller, Söhne\n2;MULLER SOHNE\n".into()),
        ("a.csv", "\"Müller, Söhne\"\nMULLER SOHNE\n".into()),
        ("a.csv", format!("name\n{LIST}").into()),
    ];
    for (name, bytes) in files {
        assert_eq!(run_on(name, &bytes, &[]), expected, "{}", bytes.escape_ascii());
    }
    assert_eq!(run_on("a.dat", table.replace("Name", "Firm"), &["--column", "firm"]), expected);
}

#[test]
fn other_files_are_refused_with_their_cause() {
    let files: [(&str, &[u8], &str); 6] = [
        ("a.txt", b"Acme\nM\xFCller\n", "Windows-1252, in line 2"),
        ("a.txt", b"A\0c\0", "without a byte-order mark"),
        ("a.xlsx", b"PK\x03\x04", "a.xlsx: found a workbook"),
        ("a.csv", b" \r\n", "no names"),
        ("a.csv", b"id,firm\n1,Acme\n", "[\"id\", \"firm\"]; choose one with --column"),
        ("a.csv", b"id,name\n1,Acme, Inc\n", "line: 2"),
    ];
    for (name, bytes, cause) in files {
        let message = run_on(name, bytes, &[]);
        assert!(message.contains(cause), "{message}");
    }
}
