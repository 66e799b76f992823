//! tightfit as a contender: each request runs on a new runtime, through the public raw API.

use std::sync::{Barrier, OnceLock};
use std::time::Instant;

use tightfit::{Error, Runtime, RuntimeBuilder, Slack, Stream, cuda, mock};

use crate::protocol::{self, Figures, Outcome, Plan, Stop};
use crate::workload::Op;
use crate::{Device, Result};

/// The operations between two looks at the clock.
const BATCH: usize = 256;

pub fn serve(device: Device, slack: Slack) -> Result<()> {
    // The context outlives the runtimes. Each gets a device of its own, whose peak starts at zero.
    let gpu = (device == Device::Cuda).then(|| cuda::Device::new(0)).transpose()?;
    let builder = || -> Result<RuntimeBuilder> {
        let builder = match &gpu {
            Some(gpu) => Runtime::builder(cuda::Device::from_context(gpu.context())?),
            None => Runtime::builder(mock::Device::new()),
        };
        Ok(builder.ignore_environment().slack(slack))
    };
    println!("{}", protocol::READY);
    while let Some((plan, ops)) = Plan::receive(&mut std::io::stdin().lock())? {
        let runtime = plan.limit.into_iter().fold(builder()?, RuntimeBuilder::limit).build()?;
        let outcome = measure(&runtime, plan, &ops)?;
        runtime.synchronize()?;
        runtime.trim()?;
        drop(runtime);
        println!("{}", protocol::answer(&outcome));
    }
    Ok(())
}

/// One thread's streams and live blocks.
struct Job<'a> {
    runtime: &'a Runtime,
    streams: Vec<Stream>,
    /// By slot, or 0.
    addresses: Vec<u64>,
}

impl<'a> Job<'a> {
    fn new(runtime: &'a Runtime, ops: &[Op]) -> Result<Self> {
        let last_stream = ops.iter().map(|op| op.stream).max().unwrap_or(0);
        let last_slot = ops.iter().map(|op| op.slot).max().unwrap_or(0);
        let streams = (0..=last_stream).map(|_| runtime.stream()).collect::<Result<_, _>>()?;
        Ok(Self { runtime, streams, addresses: vec![0; last_slot as usize + 1] })
    }

    fn run(&mut self, ops: &[Op], trims: bool, deadline: Instant) -> Result<(), Stop> {
        for batch in ops.chunks(BATCH) {
            if Instant::now() > deadline {
                return Err(Stop::OutOfTime);
            }
            for op in batch {
                let address = &mut self.addresses[op.slot as usize];
                if op.is_free {
                    // SAFETY: a workload frees each of its blocks once, and no work uses them.
                    unsafe { self.runtime.free(std::mem::take(address)) }.map_err(stop)?;
                } else {
                    let stream = &self.streams[usize::from(op.stream)];
                    *address = stream.allocate(op.size).map_err(stop)?;
                }
            }
        }
        if trims {
            self.runtime.trim().map_err(stop)?;
        }
        Ok(())
    }

    fn free_all(self) -> tightfit::Result<()> {
        let mut live = self.addresses.into_iter().filter(|&address| address != 0);
        // SAFETY: these are the blocks that `run` left live, and no work uses them.
        live.try_for_each(|address| unsafe { self.runtime.free(address) })
    }
}

fn stop(error: Error) -> Stop {
    if matches!(error, Error::OutOfMemory(_)) {
        return Stop::OutOfMemory;
    }
    eprintln!("tightfit failed: {error}");
    Stop::Crashed
}

/// A pass lasts from the first thread's start to the last one's end.
fn measure(runtime: &Runtime, plan: Plan, ops: &[Op]) -> Result<Outcome> {
    let mut jobs = (0..plan.threads).map(|_| Job::new(runtime, ops)).collect::<Result<Vec<_>>>()?;
    let (setup, pass) = ops.split_at(plan.setup);
    let (together, stopped) = (Barrier::new(jobs.len()), OnceLock::new());
    let usage = || runtime.device_usage().unwrap_or_default();
    let (before, deadline) = (usage(), Instant::now() + plan.patience);
    let work = |job: &mut Job<'_>| {
        let mut run = |ops, trims| {
            together.wait();
            let start = Instant::now();
            if let Err(why) = job.run(ops, trims, deadline) {
                stopped.get_or_init(|| why);
            }
            let end = Instant::now();
            together.wait();
            stopped.get().map_or(Ok((start, end)), |why| Err(*why))
        };
        run(setup, false)?;
        (0..plan.passes).map(|_| run(pass, plan.trims)).collect::<Result<Vec<_>, Stop>>()
    };
    let spans = std::thread::scope(|scope| {
        let (own, others) = jobs.split_first_mut().expect("a plan has a thread");
        let others: Vec<_> = others.iter_mut().map(|job| scope.spawn(|| work(job))).collect();
        others.into_iter().fold(work(own), |spans, thread| {
            let other = thread.join().expect("a thread panicked")?;
            Ok(spans?.into_iter().zip(other).map(|(a, b)| (a.0.min(b.0), a.1.max(b.1))).collect())
        })
    });
    let after = usage();
    jobs.into_iter().try_for_each(Job::free_all)?;
    Ok(spans.map(|spans| Figures {
        peak_reserved: after.peak_bytes,
        reserved: after.bytes,
        backend_calls: after.calls - before.calls,
        nanoseconds: spans.iter().map(|(start, end)| (*end - *start).as_nanos() as u64).collect(),
    }))
}
