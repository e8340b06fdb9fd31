//! Made-up company names, the same on every run.

use fastrand::Rng;

const TRADES: [&str; 12] = [
    "bank",
    "capital",
    "consulting",
    "energy",
    "foods",
    "holdings",
    "industries",
    "logistics",
    "media",
    "partners",
    "systems",
    "trading",
];
const FORMS: [&str; 8] = ["inc", "llc", "ltd", "gmbh", "corp", "group", "limited", "company"];

fn name(random: &mut Rng) -> String {
    let mut name = String::new();
    for _ in 0..random.usize(1..=2) {
        for _ in 0..random.usize(2..=3) {
            name.extend(random.choice(b"bcdfghklmnprstvz").map(|&letter| char::from(letter)));
            name.extend(random.choice(b"aeiou").map(|&letter| char::from(letter)));
        }
        name.push(' ');
    }
    if random.bool() {
        name += TRADES[random.usize(..TRADES.len())];
        name.push(' ');
    }
    name + FORMS[random.usize(..FORMS.len())]
}

pub fn names(count: usize) -> Vec<String> {
    let mut random = Rng::with_seed(1);
    (0..count).map(|_| name(&mut random)).collect()
}
