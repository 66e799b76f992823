//! The model as it is.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    tightfit_candle_bench::run()
}
