//! The allocator that a replay runs on, and what its debugging layers find.

use std::sync::{Arc, Mutex, PoisonError};

use tightfit::{AllocatorKind, Report, Runtime, RuntimeBuilder, Slack};

use crate::failure::Failure;

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Setup {
    /// best-fit, region, cuda-malloc or cuda-malloc-async
    #[arg(long, value_name = "KIND", default_value_t)]
    pub allocator: AllocatorKind,
    /// The most memory to reserve, such as 6GiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub limit: Option<u64>,
    /// The most host memory to use for what the device or the limit has no room for
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub overflow: Option<u64>,
    /// How far best-fit may reserve past peak live memory before pages move [default: 2%]
    #[arg(long, value_name = "SIZE|PERCENT|unlimited")]
    pub slack: Option<Slack>,
    /// Put a mask before and after each block, and check both at its free
    #[arg(long)]
    pub guard: bool,
    /// Fill each block with NaN when it is allocated and when it is freed
    #[arg(long)]
    pub poison: bool,
}

/// The first report of a runtime, and how many it has made.
#[derive(Clone, Default)]
pub struct Findings(Arc<Mutex<Option<(String, u64)>>>);

impl Setup {
    /// The options alone decide: `TIGHTFIT` is meant for the job, and may well name its trace.
    pub fn build(self, builder: RuntimeBuilder) -> Result<(Runtime, Findings), Failure> {
        let findings = Findings::default();
        let seen = findings.clone();
        let mut builder = builder
            .ignore_environment()
            .allocator(self.allocator)
            .overflow(self.overflow.unwrap_or(0))
            .guard(self.guard)
            .poison(self.poison)
            .on_report(move |report| {
                if matches!(report, Report::Overflow(_)) {
                    return;
                }
                let mut seen = seen.0.lock().unwrap_or_else(PoisonError::into_inner);
                seen.get_or_insert_with(|| (report.to_string(), 0)).1 += 1;
            });
        if let Some(limit) = self.limit {
            builder = builder.limit(limit);
        }
        if let Some(slack) = self.slack {
            builder = builder.slack(slack);
        }
        Ok((builder.build()?, findings))
    }
}

impl Findings {
    /// Waits for the checks that are still under way, and fails if any found something.
    pub fn conclude(&self, runtime: &Runtime) -> Result<(), Failure> {
        if runtime.has_guards() {
            runtime.check_all()?;
        }
        match &*self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            None => Ok(()),
            Some((first, count)) => {
                Err(Failure::Run(format!("guard reports: {count}. The first: {first}")))
            }
        }
    }
}

pub fn size(text: &str) -> tightfit::Result<u64> {
    text.parse().map(|tightfit::ByteSize(bytes)| bytes)
}

#[cfg(test)]
mod tests {
    use tightfit::mock;

    use super::*;

    #[test]
    fn a_write_past_a_block_fails_the_run_with_every_kind() {
        for (&allocator, written) in AllocatorKind::ALL.iter().flat_map(|k| [(k, 1000), (k, 1004)])
        {
            let setup = Setup { allocator, guard: true, poison: true, ..Setup::default() };
            let (runtime, findings) = setup.build(Runtime::builder(mock::Device::new())).unwrap();
            let stream = runtime.stream().unwrap();
            for _ in 0..2 {
                let addr = stream.allocate(1000).unwrap();
                let kernel =
                    move |memory: &mut mock::Memory<'_>| memory.fill(addr, written, [7; 4]);
                stream.backend::<mock::Stream>().unwrap().launch("fill", kernel).unwrap();
                // SAFETY: it is ours, and its only use is queued on its own stream.
                unsafe { runtime.free(addr) }.unwrap();
            }
            match (written, findings.conclude(&runtime)) {
                (1000, Ok(())) => {}
                (1004, Err(Failure::Run(why))) => {
                    assert!(
                        why.contains("2. The first: write past the end of 1000 bytes"),
                        "{why}"
                    );
                }
                other => panic!("{allocator}: {other:?}"),
            }
        }
    }
}
