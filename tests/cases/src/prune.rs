//! Pruning, `compress24`, decompression, import and export, bit for bit.

use sparsefuse_core::{DType, Layout, with_element};
use sparsefuse_ops_sparse::Sparse24Matrix;
use sparsefuse_ops_sparse::reference::{Ranking, decompress24, prune24_by};

use crate::array::{Array, Storage, Stored};
use crate::compare::{Wanted, compare};
use crate::matmul::Subjects;
use crate::matmul::case::Form;
use crate::matmul::subject::{By, Source, Subject, Unpacked};
use crate::properties::{add_special_values, extent, one_in};
use crate::report::{Faults, Report, Verdict};
use crate::runner::{Cost, Group, Typed};
use crate::values::{Values, epsilon, largest, pick};

type Pruned = Sparse24Matrix<f64>;
type Test = fn(&mut Pruning);

const TESTS: [(&str, Test); 9] = [
    ("known_values", known_values),
    ("shapes", shapes),
    ("ranking", ranking),
    ("scores", scores),
    ("mask", mask),
    ("refill", refill),
    ("compress", compress),
    ("import", import),
    ("errors", errors),
];

const SHAPES: [[usize; 2]; 14] = [
    [0, 0],
    [0, 9],
    [9, 0],
    [1, 1],
    [3, 2],
    [2, 3],
    [5, 4],
    [7, 31],
    [17, 33],
    [70, 132],
    [128, 256],
    [131, 517],
    [3, 9000],
    [2100, 12],
];

pub fn register(group: &mut Group, subjects: &Subjects) {
    subjects.iter().for_each(|typed| group.add_property("prune", typed, property));
    for (typed, (name, test)) in subjects.iter().flat_map(|typed| TESTS.map(|test| (typed, test))) {
        group.add_typed(&format!("prune::{name}"), Cost::Light, typed, move |typed, report| {
            test(&mut Pruning { subject: &*typed.subject, dtype: typed.dtype, report });
        });
    }
}

struct Pruning<'a> {
    subject: &'a dyn Subject,
    dtype: DType,
    report: &'a mut Report,
}

impl Pruning<'_> {
    fn check(&mut self, how: &str, source: Source, expected: Pruned, out: Option<Storage>) {
        let out = out.map(|storage| Array::random(&expected.shape(), &[], 1.0).stored(storage));
        let stored = out.as_ref().map(|out| out.store(self.dtype));
        let verdict = match self.subject.round_trip24(&source, stored.as_ref()) {
            Ok(unpacked) => judge(unpacked, &expected),
            Err(error) => Err(error.to_string()),
        };
        self.report.record(verdict, || match out {
            Some(out) => format!("{how}, decompressed into {out}"),
            None => how.into(),
        });
    }

    fn check_form(&mut self, form: Form, weights: &Array, out: Option<Storage>) {
        let (source, expected) = (form.source(weights, self.dtype), self.by_magnitude(weights));
        self.check(&format!("{form:?} {weights}"), source, expected, out);
    }

    /// Prunes into new storage, and over other weights.
    fn check_by(&mut self, weights: &Array, by: By<Array>) {
        let dtype = self.dtype;
        let stored = || match &by {
            By::Magnitude => By::Magnitude,
            By::ColumnScales(scales) => By::ColumnScales(scales.store(DType::F32)),
            By::Scores(scores) => By::Scores(scores.store(DType::F32)),
            By::Mask(mask) => By::Mask(mask.store(dtype)),
        };
        let (how, expected) =
            (format!("{weights} by {}", describe(&by)), reference(dtype, weights, &by));
        self.check(&how, Source::Prune(weights.store(dtype), stored()), expected.clone(), None);
        let earlier = Array::random(&weights.shape, &[], 1.0).store(dtype);
        let source = Source::PruneInto(earlier, weights.store(dtype), stored());
        self.check(&format!("{how}, over other weights"), source, expected, None);
    }

    fn by_magnitude(&self, weights: &Array) -> Pruned {
        reference(self.dtype, weights, &By::Magnitude)
    }

    fn expect_invalid(&mut self, source: Source, operand: &str, words: &str) {
        self.report.expect_invalid(self.subject.round_trip24(&source, None), operand, words);
    }
}

fn describe(by: &By<Array>) -> String {
    match by {
        By::Magnitude => "magnitude".into(),
        By::ColumnScales(scales) => format!("column scales {scales}"),
        By::Scores(scores) => format!("scores {scores}"),
        By::Mask(mask) => format!("mask {mask}"),
    }
}

/// Every element, row-major.
fn elements(dtype: DType, array: &Array) -> Values {
    let columns = array.shape[array.shape.len() - 1];
    let rows = if array.shape.len() == 2 { array.shape[0] } else { 1 };
    Values::narrow(dtype, &array.corner(&[], [rows, columns]))
}

fn reference(dtype: DType, weights: &Array, by: &By<Array>) -> Pruned {
    let shape = [weights.shape[0], weights.shape[1]];
    let other = match by {
        By::Magnitude => Values::narrow(dtype, &[]),
        By::ColumnScales(array) | By::Scores(array) => elements(DType::F32, array),
        By::Mask(mask) => elements(dtype, mask),
    };
    let (values, metadata) = with_element!(dtype, T => {
        let ranking = match by {
            By::Magnitude => Ranking::Magnitude,
            By::ColumnScales(_) => Ranking::ColumnScales(other.as_slice()),
            By::Scores(_) => Ranking::Scores(other.as_slice()),
            By::Mask(_) => Ranking::Mask(other.as_slice::<T>()),
        };
        let pruned = prune24_by(elements(dtype, weights).as_slice(), shape, ranking);
        let (values, metadata) = pruned.expect("a whole matrix").into_parts();
        (Values::new(values).widen(), metadata)
    });
    Pruned::new(shape, values, metadata).expect("valid weights")
}

fn judge(actual: Unpacked, expected: &Pruned) -> Verdict {
    let shape @ [_, k] = expected.shape();
    if actual.metadata.len() != expected.metadata().len() {
        return Err(format!("{} words of metadata", actual.metadata.len()));
    }
    let mut faults = Faults::default();
    for (index, (word, wanted)) in actual.metadata.iter().zip(expected.metadata()).enumerate() {
        if word != wanted {
            let at = [index / k.div_ceil(32), index % k.div_ceil(32)];
            faults.add(|| format!("{at:?} is {word:#010x}, expected {wanted:#010x}"));
        }
    }
    faults.verdict(|| "wrong words of exported metadata".into())?;
    let len = [expected.values().len()];
    compare(actual.values, &len, &len, Wanted::Bits(expected.values()))
        .map_err(|fault| format!("exported values: {fault}"))?;
    compare(actual.dense, &shape, &shape, Wanted::Bits(&decompress24(expected)))
        .map_err(|fault| format!("decompressed: {fault}"))
}

/// Any shape, layout and ranking. Values from a short list give ties.
fn property(typed: &Typed<dyn Subject>, report: &mut Report, largest: usize) {
    let mut pruning = Pruning { subject: &*typed.subject, dtype: typed.dtype, report };
    let (first, second) = (extent(largest), extent(largest.min(64)));
    let shape = pick(&[[first, second], [second, first]]);
    let draw = |shape: &[usize]| {
        let mut array = Array::random(shape, &[], 1.0).stored(Storage::random());
        if one_in(2) {
            array.block.fill_with(|| pick(&[0.0, -0.0, 1.0, -1.0, 2.0, -0.5]));
        }
        add_special_values(&mut array.block);
        array
    };
    let weights = draw(&shape);
    match fastrand::u8(..6) {
        0 => pruning.check_by(&weights, By::ColumnScales(draw(&shape[1..]))),
        1 => pruning.check_by(&weights, By::Scores(draw(&shape))),
        2 => pruning.check_by(&weights, By::Mask(already_sparse(shape).stored(Storage::random()))),
        _ => {
            let form = pick(&[Form::Pruned, Form::PrunedInto, Form::Imported]);
            pruning.check_form(form, &weights, one_in(2).then(Storage::random));
        }
    }
}

fn known_values(pruning: &mut Pruning) {
    let rows =
        [[1.0, -3.0, 2.0, 0.5, 0.1, 0.2, 0.3, 0.4], [4.0, 1.0, -5.0, 3.0, 0.0, 0.0, 0.0, 0.0]];
    let source =
        Source::Prune(Array::new(&[2, 8], rows.as_flattened()).store(pruning.dtype), By::Magnitude);
    let actual = pruning.subject.round_trip24(&source, None);
    let actual = actual.map(|unpacked| (unpacked.values.memory.widen(), unpacked.metadata));
    let values = Values::narrow(pruning.dtype, &[-3.0, 2.0, 0.3, 0.4, 4.0, -5.0, 0.0, 0.0]).widen();
    let expected = Ok((values, vec![0xC6, 0x35]));
    pruning.report.expect(actual == expected, format_args!("{actual:x?} is {expected:x?}"));
}

fn shapes(pruning: &mut Pruning) {
    for shape in SHAPES {
        let weights = Array::random(&shape, &[], 1.0);
        pruning.check_form(Form::Pruned, &weights, None);
        pruning.check_form(Form::PrunedInto, &weights, Some(Storage::GUARDED));
    }
    for (shape, storage) in
        [[37, 75], [72, 136]].into_iter().flat_map(|x| Storage::ALL.map(|y| (x, y)))
    {
        let weights = Array::random(&shape, &[], 1.0).stored(storage);
        pruning.check_form(Form::Pruned, &weights, Some(storage));
    }
    for periods in [[1, 40], [20, 1]] {
        pruning.check_form(Form::Pruned, &Array::random(&[20, 40], &periods, 1.0), None);
    }
}

/// Every group of four that ties, signed zeros, neighbouring values, infinities and NaNs can form.
fn ranking(pruning: &mut Pruning) {
    let dtype = pruning.dtype;
    let subnormal = 1.0 / largest(dtype) / 2.0;
    let high_nan = f64::from_bits(0xFFFC_0000_0000_0000);
    let values = [
        0.0,
        -0.0,
        subnormal,
        1.0,
        -1.0,
        1.0 + epsilon(dtype),
        -largest(dtype),
        f64::INFINITY,
        f64::NAN,
        high_nan,
    ];
    let weights = Array::matrix([100, 400], |row, column| {
        values[(100 * row + column / 4) / 10usize.pow(column as u32 % 4) % 10]
    });
    pruning.check_form(Form::Pruned, &weights, None);
    pruning.check_form(Form::Imported, &weights, None);
    // Short last groups compete with their padding.
    for k in [1, 2, 3, 6, 35] {
        pruning.check_form(Form::Pruned, &Array::matrix([200, k], |_, _| pick(&values)), None);
    }
}

/// Weights with none, one or two non-zeros in each group, in every position.
fn already_sparse([n, k]: [usize; 2]) -> Array {
    let masks: Vec<u8> = (0..16u8).filter(|mask| mask.count_ones() <= 2).collect();
    let masks: Vec<u8> = (0..n * k.div_ceil(4)).map(|_| pick(&masks)).collect();
    Array::matrix([n, k], |row, column| {
        match masks[row * k.div_ceil(4) + column / 4] >> (column % 4) & 1 {
            1 => pick(&[0.5, -2.0, 3.0, f64::NAN, f64::NEG_INFINITY]),
            _ => pick(&[0.0, -0.0]),
        }
    })
}

/// Each shape, with a layout for the weights and another for what ranks them.
fn layouts() -> impl Iterator<Item = ([usize; 2], Storage, Storage)> {
    let storage = |turn: usize| Storage::ALL[turn % Storage::ALL.len()];
    SHAPES
        .into_iter()
        .enumerate()
        .map(move |(turn, shape)| (shape, storage(turn), storage(turn / 2)))
}

fn scores(pruning: &mut Pruning) {
    for (shape, storage, other) in layouts() {
        let weights = Array::random(&shape, &[], 1.0).stored(storage);
        pruning.check_by(
            &weights,
            By::ColumnScales(Array::random(&shape[1..], &[], 9.0).stored(other)),
        );
        pruning.check_by(&weights, By::Scores(Array::random(&shape, &[], 1.0).stored(other)));
    }
    // Ties, signs, and last groups whose real positions have the lowest scores there are.
    let special =
        [0.0, -0.0, 1.0, -1.0, 2.0, -0.5, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, -f64::NAN];
    for k in [1, 2, 3, 67] {
        let draw = |shape| Array::matrix(shape, |_, _| pick(&special));
        pruning.check_by(&Array::random(&[300, k], &[], 1.0), By::Scores(draw([300, k])));
        pruning.check_by(&draw([300, k]), By::ColumnScales(Array::new(&[k], &draw([1, k]).block)));
    }
}

fn mask(pruning: &mut Pruning) {
    for (shape, storage, other) in layouts() {
        let weights = Array::matrix(shape, |_, _| pick(&[0.5, -2.0, 3.0, -0.0, f64::NAN]));
        pruning.check_by(&weights.stored(storage), By::Mask(already_sparse(shape).stored(other)));
    }
}

fn refill(pruning: &mut Pruning) {
    let dtype = pruning.dtype;
    for (shape, storage, _) in layouts() {
        let [earlier, weights] = [(); 2].map(|()| Array::random(&shape, &[], 1.0).stored(storage));
        let pattern = pruning.by_magnitude(&earlier);
        let expected =
            prune24_by(&elements(dtype, &weights).widen(), shape, Ranking::PatternOf(&pattern));
        let source = Source::Refill(earlier.store(dtype), weights.store(dtype));
        pruning.check(
            &format!("refill24 {weights}"),
            source,
            expected.expect("a whole matrix"),
            None,
        );
    }
}

fn compress(pruning: &mut Pruning) {
    for (turn, shape) in SHAPES.into_iter().enumerate() {
        let weights = already_sparse(shape).stored(Storage::ALL[turn % Storage::ALL.len()]);
        let (source, expected) =
            (Source::Compress(weights.store(pruning.dtype)), pruning.by_magnitude(&weights));
        pruning.check(&format!("compress24 {weights}"), source, expected, None);
    }
    // The error names the first crowded group in row-major order, whatever the layout.
    let subnormal = 1.0 / largest(pruning.dtype) / 2.0;
    for (storage, [row, group]) in
        Storage::ALL.into_iter().zip([[0, 0], [77, 128], [129, 5]].repeat(3))
    {
        let mut weights = already_sparse([131, 515]).stored(storage);
        for start in [515 * row + 4 * group, 515 * (row + 1)] {
            weights.block[start..][..3].copy_from_slice(&[1.0, subnormal, f64::NAN]);
        }
        let place = format!("row {row}, group {group},");
        pruning.expect_invalid(Source::Compress(weights.store(pruning.dtype)), "weights", &place);
    }
}

fn import(pruning: &mut Pruning) {
    for shape in SHAPES {
        pruning.check_form(Form::Imported, &Array::random(&shape, &[], 1.0), None);
    }
    // Pruning would not choose these masks: they keep zeros at high positions, and past K.
    let (values, metadata) = ([0.0, 0.0, 2.0, 0.0, 0.0, 3.0, 0.0, 0.0], vec![0x9C, 0xCA]);
    let source = Source::Import([2, 5], Values::narrow(pruning.dtype, &values), metadata.clone());
    let actual = pruning.subject.round_trip24(&source, None).map(|unpacked| {
        (unpacked.values.memory.widen(), unpacked.metadata, unpacked.dense.memory.widen())
    });
    let dense = vec![0.0, 0.0, 0.0, 0.0, 2.0, 0.0, 0.0, 0.0, 3.0, 0.0];
    let expected = Ok((values.to_vec(), metadata, dense));
    pruning.report.expect(actual == expected, format_args!("{actual:x?} is {expected:x?}"));
}

fn errors(pruning: &mut Pruning) {
    let dtype = pruning.dtype;
    let import = |k, len, metadata: &[u32]| {
        Source::Import([2, k], Values::narrow(dtype, &vec![1.0; len]), metadata.to_vec())
    };
    for mask in (0..16u32).filter(|mask| mask.count_ones() != 2) {
        let source = import(8, 8, &[0x33, mask << 4 | 3]);
        pruning.expect_invalid(source, "metadata", "row 1, group 1");
    }
    pruning.expect_invalid(import(8, 8, &[0x333, 0x33]), "metadata", "row 0, group 2");
    pruning.expect_invalid(import(7, 8, &[0x33, 0x93]), "values", "row 1, group 1");
    pruning.expect_invalid(import(8, 7, &[0x33, 0x33]), "values", "7 elements");
    pruning.expect_invalid(import(8, 8, &[0x33]), "metadata", "1 elements");

    let stored = |shape: &[usize]| Array::random(shape, &[], 1.0).store(dtype);
    pruning.expect_invalid(Source::Prune(stored(&[8]), By::Magnitude), "weights", "two dimensions");
    pruning.expect_invalid(Source::Compress(stored(&[1, 2, 8])), "weights", "two dimensions");
    pruning.expect_invalid(
        Source::PruneInto(stored(&[2, 8]), stored(&[2, 7]), By::Magnitude),
        "out",
        "[2, 8]",
    );
    pruning.expect_invalid(Source::Refill(stored(&[2, 8]), stored(&[3, 8])), "out", "[2, 8]");
    for shape in [[1 << 40, 1 << 20], [3, 1 << 60]] {
        let layout = Layout::strided(shape, [0, 0]).expect("a valid shape");
        let repeated = Stored { layout, memory: Values::narrow(dtype, &[1.0]) };
        pruning.expect_invalid(Source::Compress(repeated), "weights", "row 0, group 0");
    }
    let scores = |shape: &[usize]| Array::random(shape, &[], 1.0).store(DType::F32);
    for (by, operand, words) in [
        (By::ColumnScales(scores(&[2])), "column_scales", "expected [8]"),
        (By::Scores(scores(&[8, 2])), "scores", "expected [2, 8]"),
        (By::Mask(stored(&[8])), "mask", "expected [2, 8]"),
        (By::Mask(stored(&[2, 8])), "mask", "row 0, group 0"),
    ] {
        pruning.expect_invalid(Source::Prune(stored(&[2, 8]), by), operand, words);
    }
    let (source, out) = (Source::Prune(stored(&[2, 8]), By::Magnitude), stored(&[8, 2]));
    pruning.report.expect_invalid(
        pruning.subject.round_trip24(&source, Some(&out)),
        "out",
        "[8, 2]",
    );
}
