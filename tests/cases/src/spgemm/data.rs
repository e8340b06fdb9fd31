//! Real matrices, from `$SPARSEFUSE_DATA/matrices`: A·A, or A·Aᵀ where A is not square.

use std::error::Error;
use std::path::{Path, PathBuf};

use sparsefuse_core::DType;
use sparsefuse_formats::matrix_market;

use super::matrices::Sparse;
use super::subject::Options;
use super::{ALGORITHMS, Products, Subjects};
use crate::report::Report;
use crate::runner::{Cost, Group};

/// The quick test compares one row in this many with the reference.
const SAMPLE_STEP: usize = 41;

pub fn register(group: &mut Group, subjects: &Subjects) {
    let Some(data) = std::env::var_os("SPARSEFUSE_DATA") else {
        let skip = |_: &mut Report| Ok(Some("SPARSEFUSE_DATA is not set".into()));
        return group.add("data", Cost::Light, Box::new(skip));
    };
    let folder = PathBuf::from(data).join("matrices");
    let index = match read_index(&folder.join("INDEX.tsv")) {
        Ok(index) => index,
        Err(error) => {
            let fault = format!("{} has no readable INDEX.tsv: {error}", folder.display());
            let fail = move |report: &mut Report| {
                report.record(Err(fault), || "SPARSEFUSE_DATA".into());
                Ok(None)
            };
            return group.add("data", Cost::Light, Box::new(fail));
        }
    };
    let typed = subjects.iter().find(|typed| typed.dtype == DType::F64).expect("every type");
    for (name, entries) in index {
        for (family, cost) in [("data", Cost::Light), ("large::data", Cost::Heavy)] {
            let path = folder.join(format!("{name}.mtx.gz"));
            group.add_typed(&format!("{family}::{name}"), cost, typed, move |typed, report| {
                let mut products =
                    Products { subject: &*typed.subject, dtype: typed.dtype, report };
                match read_operands(&path) {
                    Ok([a, b]) => check(&mut products, &a, &b, entries, cost),
                    Err(error) => {
                        products.report.record(Err(error.to_string()), || "reading".into())
                    }
                }
            });
        }
    }
}

/// Each matrix's name, and the number of entries in its product.
fn read_index(path: &Path) -> Result<Vec<(String, usize)>, Box<dyn Error>> {
    let text = std::fs::read_to_string(path)?;
    let header = text.lines().next().unwrap_or_default();
    let field =
        header.split('\t').position(|name| name == "nnz_product").ok_or("no nnz_product")?;
    let rows = text.lines().skip(1).map(|line| line.split('\t').collect::<Vec<_>>());
    rows.map(|row| Ok((row[0].into(), row.get(field).ok_or("a short line")?.parse()?))).collect()
}

fn read_operands(path: &Path) -> Result<[Sparse; 2], Box<dyn Error>> {
    let a = matrix_market::read::<f64>(path)?;
    let b = if a.shape()[0] == a.shape()[1] { a.clone() } else { a.transpose()? };
    Ok([a.into(), b.into()])
}

fn check(products: &mut Products, a: &Sparse, b: &Sparse, entries: usize, cost: Cost) {
    let (step, algorithms) =
        if cost == Cost::Light { (SAMPLE_STEP, &ALGORITHMS[..1]) } else { (1, &ALGORITHMS[..]) };
    let rows = products.reference(a, b, step);
    for &algorithm in algorithms {
        let options = Options { algorithm, ..Options::default() };
        if let Some(product) = products.check_run(a, b, options, &rows) {
            let found = product.columns.len();
            products.report.expect(found == entries, format_args!("{found} entries are {entries}"));
        }
    }
}
