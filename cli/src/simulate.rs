//! Runs a job on the mock to see what it reserves and whether it fits. Nothing here is timed.

use tightfit::{ByteSize, Error, Runtime, mib};

use crate::analysis::Stuck;
use crate::backend::{MAX_MOCK, mock_for};
use crate::failure::Failure;
use crate::progress;
use crate::setup::Setup;
use crate::trace::Trace;

/// The step in which the mock, like CUDA, gives out memory.
pub const GRANULE: u64 = mib(2);

/// The allocator's own records of more live blocks than this would outweigh the trace.
const MAX_BLOCKS: usize = 2_000_000;

/// Why the job is not run, if it is not.
pub fn too_large(trace: &Trace) -> Option<String> {
    let what = match () {
        () if trace.peak_requested() > MAX_MOCK => ByteSize(MAX_MOCK).to_string(),
        () if trace.slots > MAX_BLOCKS => format!("{MAX_BLOCKS} live blocks"),
        () => return None,
    };
    Some(format!("the job needs more than the {what} that can be simulated"))
}

#[derive(Clone, Copy)]
pub struct Simulation<'a> {
    pub trace: &'a Trace,
    pub setup: Setup,
    /// Whether to also serve, and at once free, the last request that the file shows as refused.
    pub with_refused: bool,
    /// More than one needs a closed trace.
    pub passes: u32,
}

pub struct Outcome {
    pub peak_reserved: u64,
    pub backend_calls: u64,
    pub stuck: Option<Stuck>,
}

impl<'a> Simulation<'a> {
    /// One pass, with the default settings.
    pub fn of(trace: &'a Trace) -> Self {
        Self { trace, setup: Setup::default(), with_refused: false, passes: 1 }
    }

    /// On a device of this size, with the request that failed. `None` if the mock has no such size.
    pub fn within(self, capacity: u64) -> Option<Self> {
        let is_possible = (GRANULE..=MAX_MOCK).contains(&capacity);
        let setup = Setup { limit: Some(capacity), ..self.setup };
        is_possible.then_some(Self { setup, with_refused: true, ..self })
    }

    pub fn run(self, task: &str) -> Result<Outcome, Failure> {
        self.watch(task, |_, _| ())
    }

    /// Calls `watcher` after each operation, with the number done in this pass.
    pub fn watch(
        self,
        task: &str,
        mut watcher: impl FnMut(usize, &Runtime),
    ) -> Result<Outcome, Failure> {
        let device = mock_for(self.setup.limit.unwrap_or(MAX_MOCK));
        let (runtime, _) = self.setup.build(Runtime::builder(device))?;
        let stuck = self.serve(&runtime, task, &mut watcher)?;
        let usage = runtime.device_usage().unwrap_or_default();
        Ok(Outcome { peak_reserved: usage.peak_bytes, backend_calls: usage.calls, stuck })
    }

    fn serve(
        self,
        runtime: &Runtime,
        task: &str,
        watcher: &mut impl FnMut(usize, &Runtime),
    ) -> Result<Option<Stuck>, Error> {
        const BATCH: usize = 1 << 14;
        let trace = self.trace;
        let streams =
            (0..trace.streams).map(|_| runtime.stream()).collect::<Result<Vec<_>, _>>()?;
        let refused = trace.refusals().next_back().filter(|_| self.with_refused);
        let mut addresses = vec![0; trace.slots];
        let bar = progress::bar(task, Some(trace.ops.len() as u64 * u64::from(self.passes)));
        let stuck = |error, done, refusal| match error {
            Error::OutOfMemory(report) => Ok(Some(Stuck { done, refusal, report: *report })),
            other => Err(other),
        };
        for done in (0..self.passes).flat_map(|_| 0..=trace.ops.len()) {
            if let Some((_, refusal)) = refused.filter(|(at, _)| *at == done) {
                match streams[usize::from(refusal.stream)].allocate(refusal.size) {
                    // SAFETY: it was allocated just now, and nothing uses it.
                    Ok(address) => unsafe { runtime.free(address)? },
                    Err(error) => return stuck(error, done, Some(refusal)),
                }
            }
            let Some(op) = trace.ops.get(done) else { continue };
            if let Err(error) = crate::replay::serve(runtime, &streams, &mut addresses, op) {
                return stuck(error, done, None);
            }
            watcher(done + 1, runtime);
            if (done + 1).is_multiple_of(BATCH) {
                bar.inc(BATCH as u64);
            }
        }
        Ok(None)
    }
}
