//! What a replay measured, for people and for programs.

use std::fmt;

use tightfit::{AllocatorKind, ByteSize};

use crate::backend::Backend;
use crate::replay::{Pass, Replay};
use crate::setup::Setup;

/// The field names are the JSON keys. Warm figures are null after a single pass.
#[derive(serde::Serialize)]
pub struct Report {
    device: &'static str,
    device_name: String,
    allocator: String,
    guard: bool,
    poison: bool,
    /// In one pass, over all threads.
    ops: u64,
    passes: usize,
    threads: u32,
    peak_requested_bytes: u64,
    peak_reserved_bytes: u64,
    peak_host_bytes: u64,
    first_pass_ms: f64,
    first_pass_backend_calls: u64,
    /// Of the median warm pass.
    warm_ns_per_op: Option<f64>,
    warm_mean_ns_per_op: Option<f64>,
    /// In all warm passes together.
    warm_backend_calls: Option<u64>,
    verified: bool,
    /// Under the limit, on the mock. Null without a limit, or if the file records no failure.
    pub fits_with_failed_request: Option<bool>,
    /// Standard error has them too.
    pub warnings: Vec<String>,
}

impl Report {
    pub fn new(
        backend: &Backend,
        setup: Setup,
        replay: &Replay<'_>,
        passes: &[Pass],
        threads: u32,
    ) -> Self {
        let ops = replay.script.ops() as u64 * u64::from(threads);
        let warm = passes.get(1..).filter(|warm| !warm.is_empty());
        let ns_per_op = |pass: &Pass| pass.time.as_nanos() as f64 / ops.max(1) as f64;
        let mut times: Vec<f64> = warm.into_iter().flatten().map(ns_per_op).collect();
        times.sort_by(f64::total_cmp);
        Self {
            device: backend.name(),
            device_name: replay.runtime.device_info().name.clone(),
            allocator: setup.allocator.to_string(),
            guard: setup.guard,
            poison: setup.poison,
            ops,
            passes: passes.len(),
            threads,
            peak_requested_bytes: replay.runtime.stats().peak_requested,
            peak_reserved_bytes: replay.runtime.device_usage().unwrap_or_default().peak_bytes,
            peak_host_bytes: replay.runtime.stats().peak_host,
            first_pass_ms: passes.first().map_or(0.0, |pass| pass.time.as_secs_f64() * 1e3),
            first_pass_backend_calls: passes.first().map_or(0, |pass| pass.backend_calls),
            warm_ns_per_op: times.get(times.len() / 2).copied(),
            warm_mean_ns_per_op: warm.map(|warm| times.iter().sum::<f64>() / warm.len() as f64),
            warm_backend_calls: warm.map(|warm| warm.iter().map(|pass| pass.backend_calls).sum()),
            verified: replay.verifier.is_some(),
            fits_with_failed_request: None,
            warnings: replay.script.trace.warnings.clone(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.device {
            "mock" => {
                writeln!(f, "device          mock (a simulated GPU: times leave out the driver)")?
            }
            device => writeln!(f, "device          {device} ({})", self.device_name)?,
        }
        if self.allocator != AllocatorKind::default().to_string() || self.guard || self.poison {
            let guard = if self.guard { ", with guards (all intact)" } else { "" };
            let poison = if self.poison { ", with poison" } else { "" };
            writeln!(f, "allocator       {}{guard}{poison}", self.allocator)?;
        }
        writeln!(
            f,
            "operations      {} a pass, passes: {}, threads: {}",
            self.ops, self.passes, self.threads
        )?;
        let (requested, reserved) = (self.peak_requested_bytes, self.peak_reserved_bytes);
        writeln!(f, "peak requested  {}", ByteSize(requested))?;
        write!(f, "peak reserved   {}", ByteSize(reserved))?;
        if requested > 0 {
            write!(f, " ({:.3} times requested)", reserved as f64 / requested as f64)?;
        }
        if self.peak_host_bytes > 0 {
            write!(f, "\npeak on host    {}", ByteSize(self.peak_host_bytes))?;
        }
        write!(f, "\nfirst pass      {:.1} ms", self.first_pass_ms)?;
        if let Some((ns, calls)) = self.warm_ns_per_op.zip(self.warm_backend_calls) {
            write!(f, "\nwarm passes     {ns:.1} ns an operation, {calls} backend calls in all")?;
        }
        if let Some(fits) = self.fits_with_failed_request {
            let fits = if fits { "fits" } else { "does not fit" };
            write!(f, "\nfailed request  left out above; with it, the job {fits} in the limit")?;
        }
        if self.verified {
            write!(f, "\nverified        every block kept its contents")?;
        }
        Ok(())
    }
}
