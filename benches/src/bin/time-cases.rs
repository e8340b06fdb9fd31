//! Our side of the peer scripts: `time-cases DEVICE` prints the device's name, then answers each line
//! of JSON on its input with one on its output.

use serde_json::{Value, json};
use sparsefuse_benches::cases::{Request, read_line};
use sparsefuse_benches::strided::Pools;
use sparsefuse_benches::{Result, surroundings};

fn main() {
    if let Err(error) = serve(&std::env::args().nth(1).unwrap_or_default()) {
        reply(Err(error));
        std::process::exit(1);
    }
}

fn serve(name: &str) -> Result<()> {
    let (device, facts) = surroundings::open(name)?;
    reply(Ok(facts));
    let mut pools = Pools::default();
    while let Some(line) = read_line() {
        let request = serde_json::from_str::<Request>(&line?);
        reply(request.map_err(Into::into).and_then(|request| request.answer(&device, &mut pools)));
    }
    Ok(())
}

fn reply(answer: Result<Value>) {
    println!("{}", answer.unwrap_or_else(|error| json!({ "error": error.to_string() })));
}
