//! One line gives a program on cudarc the pool. Try `echo 100 | cargo run --release --example with_pool`.

mod job;

use tightfit_preload as _;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    job::run()
}
