//! `with_pool` without its one line.

mod job;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    job::run()
}
