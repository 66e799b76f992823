//! The model with the one line.

use tightfit_preload as _;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    tightfit_candle_bench::run()
}
