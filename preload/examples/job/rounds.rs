//! How `benches/run` drives a program.

use std::error::Error;
use std::time::Instant;

/// For each number on standard input, runs that many rounds, and prints the seconds of one and the
/// result of the last.
pub fn serve(mut round: impl FnMut() -> Result<f64, Box<dyn Error>>) -> Result<(), Box<dyn Error>> {
    for line in std::io::stdin().lines() {
        let (count, start): (u32, _) = (line?.trim().parse()?, Instant::now());
        let result = (0..count).try_fold(0.0, |_, _| round())?;
        println!("rounds {} {result}", start.elapsed().as_secs_f64() / f64::from(count));
    }
    Ok(())
}
