//! Serves a job again and again, on one thread or several, and times each pass.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tightfit::Runtime;

use crate::failure::Failure;
use crate::script::{Halt, Player, Script};
use crate::verify::{Block, Verifier};
use crate::{budget, progress};

/// Unless the user says otherwise.
pub const PASSES: u32 = 8;

/// Live at once.
pub const MAX_BLOCKS: usize = 10_000_000;

pub struct Replay<'a> {
    pub script: &'a Script<'a>,
    pub runtime: &'a Runtime,
    pub verifier: Option<&'a dyn Verifier>,
}

pub struct Pass {
    pub time: Duration,
    pub backend_calls: u64,
}

/// Why a pass stopped.
type Stop = Box<dyn std::error::Error>;

struct Job<'a> {
    player: Player<'a>,
    /// By slot, when verifying.
    blocks: Vec<Block>,
    /// Makes its patterns differ from every other pass's and thread's.
    next_serial: u64,
}

impl Replay<'_> {
    pub fn run(&self, passes: u32, threads: u32) -> Result<Vec<Pass>, Failure> {
        let job = |thread: u32| -> Result<Job<'_>, Failure> {
            Ok(Job {
                player: Player::new(self.script, self.runtime)?,
                blocks: vec![
                    Block::default();
                    self.verifier.map_or(0, |_| self.script.trace.slots)
                ],
                next_serial: u64::from(thread) << 48,
            })
        };
        let (mut own, others) = (job(0)?, (1..threads).map(job).collect::<Result<Vec<_>, _>>()?);
        let crew = Crew { barrier: Barrier::new(threads as usize), stops: AtomicBool::new(false) };
        let bar = progress::bar("replaying", Some(passes.into()));
        let passes = std::thread::scope(|scope| {
            let work = |mut job: Job<'_>| self.work(&mut job, passes, &crew, || ());
            let others: Vec<_> =
                others.into_iter().map(|job| scope.spawn(move || work(job))).collect();
            let own = self.work(&mut own, passes, &crew, || bar.inc(1));
            let mut joined =
                others.into_iter().map(|thread| thread.join().expect("a worker panicked"));
            joined.try_fold(own?, |own, other| other.map(|_| own))
        })?;
        self.read_checks()?;
        Ok(passes)
    }

    /// All threads start and end each pass together, so any of them can time it.
    fn work(
        &self,
        job: &mut Job<'_>,
        passes: u32,
        crew: &Crew,
        after_pass: impl Fn(),
    ) -> Result<Vec<Pass>, Failure> {
        let calls = || self.runtime.device_usage().unwrap_or_default().calls;
        let mut times = Vec::new();
        for pass in 1..=passes {
            let before = calls();
            crew.barrier.wait();
            let start = Instant::now();
            let outcome = match self.verifier {
                None => job.player.pass(|player, at, op| Ok(player.serve(at, op).map(drop)?)),
                Some(verifier) => job.verified_pass(verifier),
            };
            crew.stops.fetch_or(outcome.is_err() || budget::is_late(), Ordering::Relaxed);
            crew.barrier.wait();
            times.push(Pass { time: start.elapsed(), backend_calls: calls() - before });
            after_pass();
            outcome.map_err(|Halt { done, request, error }| {
                let trace = self.script.trace;
                let place = trace.place(request.map_or_else(|| trace.line_of(done), |r| r.line));
                Failure::Run(format!("{place}, pass {pass}: {error}"))
            })?;
            if crew.stops.load(Ordering::Relaxed) {
                break;
            }
        }
        Ok(times)
    }

    fn read_checks(&self) -> Result<(), Failure> {
        let Some(verifier) = self.verifier else { return Ok(()) };
        let failed = |why: String| Failure::Run(format!("verification failed: {why}"));
        self.runtime.synchronize().map_err(|error| failed(error.to_string()))?;
        match verifier.first_damaged().map_err(failed)? {
            None => Ok(()),
            Some(op) => Err(failed(format!(
                "the block of {} was overwritten while live",
                self.script.trace.place_of(op)
            ))),
        }
    }
}

impl Job<'_> {
    /// Only queues work. Waiting for any of it would hide the very faults that it looks for.
    fn verified_pass(&mut self, verifier: &dyn Verifier) -> Result<(), Halt<Stop>> {
        self.player.pass(|player, index, op| {
            let block = &mut self.blocks[op.slot as usize];
            if op.is_free {
                verifier.check(player.stream(op), *block)?;
            }
            let address = player.serve(index, op)?;
            if !op.is_free {
                self.next_serial += 1;
                *block = Block::new(address, op.size, self.next_serial, index);
                verifier.fill(player.stream(op), *block)?;
            }
            Ok(())
        })
    }
}

struct Crew {
    barrier: Barrier,
    stops: AtomicBool,
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use tightfit::{Stream, mock};

    use super::*;
    use crate::trace::Trace;
    use crate::verify::OnMock;

    /// Two streams take turns with the same amount of memory.
    fn relay() -> Trace {
        let turn = |i| format!("allocate,0x100,2097152,{0:#x}\nfree,0x100,2097152,{0:#x}\n", i % 2);
        let log = format!("Action,Pointer,Size,Stream\n{}", (0..40).map(turn).collect::<String>());
        let content = crate::trace::open(log.as_bytes(), None, crate::trace::Limits::STANDARD);
        content.unwrap().into_trace().unwrap()
    }

    /// Plants an early reuse: the work goes to twins of the streams, which the allocator knows
    /// nothing of, so it takes every block for idle as soon as it is freed.
    struct Early(OnMock, Runtime, Mutex<Vec<(Stream, Stream)>>);

    impl Early {
        fn twin(&self, stream: &Stream) -> Stream {
            let mut twins = self.2.lock().unwrap();
            if !twins.iter().any(|(known, _)| known == stream) {
                twins.push((stream.clone(), self.1.stream().unwrap()));
            }
            twins.iter().find(|(known, _)| known == stream).unwrap().1.clone()
        }
    }

    impl Verifier for Early {
        fn fill(&self, stream: &Stream, block: Block) -> Result<(), String> {
            self.0.fill(&self.twin(stream), block)
        }

        fn check(&self, stream: &Stream, block: Block) -> Result<(), String> {
            self.0.check(&self.twin(stream), block)
        }

        fn first_damaged(&self) -> Result<Option<usize>, String> {
            self.0.first_damaged()
        }
    }

    fn verify(device: mock::Builder, plant: bool) -> Result<(), Failure> {
        let runtime = &Runtime::builder(device.build()).build().unwrap();
        let (honest, early) =
            (OnMock::new(), Early(OnMock::new(), runtime.clone(), Mutex::default()));
        let verifier: Option<&dyn Verifier> = Some(if plant { &early } else { &honest });
        Replay { script: &Script::of(&relay()), runtime, verifier }.run(2, 1).map(drop)
    }

    #[test]
    fn an_early_reuse_fails_verification() {
        for seed in 0..10 {
            let device = mock::Device::builder().seed(seed);
            assert_eq!(verify(device.clone(), false), Ok(()));
            let Err(Failure::Run(why)) = verify(device.clone(), true) else { panic!("it passed") };
            assert!(why.contains("race"), "{why}");
            // The patterns alone catch it too, as they must on a real GPU.
            let Err(Failure::Run(why)) = verify(device.detect_races(false), true) else {
                panic!("it passed")
            };
            assert!(why.contains("was overwritten"), "{why}");
        }
    }
}
