//! One pass of a recorded job through the public raw API. Every command runs a job through here, so
//! that they cannot disagree on what it is.
//!
//! A pass plays the file, and then clears up: it frees what is still live, oldest first, and drops
//! its private pools.

use std::collections::BTreeMap;

use tightfit::{Error, PrivatePool, Runtime, Stream};

use crate::trace::{Mark, Op, Owner, PoolId, Refusal, Trace};

/// What happens between two operations.
#[derive(Clone, Copy)]
enum Cue {
    /// A private pool had this much idle when the history began. Its graphs need that at each launch,
    /// for temporaries that the file does not show.
    Hold(Refusal),
    /// PyTorch releases a private pool's segments only once its graphs are gone.
    End(PoolId),
    /// The last request that failed.
    Refused(Refusal),
}

pub struct Script<'a> {
    pub trace: &'a Trace,
    /// Each with the number of operations before it.
    cues: Vec<(usize, Cue)>,
    /// The allocations that the file never frees.
    leftovers: Vec<u32>,
}

/// Where a pass stopped.
pub struct Halt<E> {
    /// Operations before it.
    pub done: usize,
    /// The request, unless it is the next operation.
    pub request: Option<Refusal>,
    pub error: E,
}

fn holds(trace: &Trace) -> impl Iterator<Item = Cue> {
    let mut idle = BTreeMap::<Owner, u64>::new();
    let segments = trace.segments.iter().flat_map(|segments| segments.owned());
    for (start, end, owner) in segments.filter(|(_, _, owner)| owner.pool.is_some()) {
        *idle.entry(owner).or_default() += end - start;
    }
    for (at, op) in trace.ops[..trace.early].iter().enumerate() {
        if let Some(idle) = idle.get_mut(&Owner { stream: op.stream, pool: trace.pool_of(at) }) {
            *idle = idle.saturating_sub(op.size.checked_next_multiple_of(512).unwrap_or(op.size));
        }
    }
    idle.into_iter().filter(|(_, size)| *size > 0).map(|(Owner { stream, pool }, size)| {
        Cue::Hold(Refusal { size, stream, pool, device_free: None, site: None, line: 0 })
    })
}

impl<'a> Script<'a> {
    pub fn of(trace: &'a Trace) -> Self {
        let mut cues: Vec<_> = holds(trace).map(|cue| (trace.early, cue)).collect();
        let last = trace.marks.iter().rposition(|(_, mark)| matches!(mark, Mark::Refused(_)));
        cues.extend(trace.marks.iter().enumerate().filter_map(|(index, &(at, mark))| match mark {
            Mark::Release(_, _, owner) => Some((at, Cue::End(owner.pool?))),
            Mark::Refused(refusal) if Some(index) == last => Some((at, Cue::Refused(refusal))),
            _ => None,
        }));
        Self { trace, cues, leftovers: trace.leftovers() }
    }

    /// In one pass.
    pub fn ops(&self) -> usize {
        self.trace.ops.len() + self.leftovers.len()
    }

    pub fn has_refusal(&self) -> bool {
        self.cues.iter().any(|(_, cue)| matches!(cue, Cue::Refused(_)))
    }
}

/// One thread's copy of the job.
pub struct Player<'a> {
    script: &'a Script<'a>,
    runtime: &'a Runtime,
    streams: Vec<Stream>,
    /// Each is made at its first use.
    pools: BTreeMap<PoolId, PrivatePool>,
    /// By slot.
    addresses: Vec<u64>,
}

impl<'a> Player<'a> {
    pub fn new(script: &'a Script<'a>, runtime: &'a Runtime) -> Result<Self, Error> {
        let streams = (0..script.trace.streams).map(|_| runtime.stream());
        let (streams, addresses) =
            (streams.collect::<Result<_, _>>()?, vec![0; script.trace.slots]);
        Ok(Self { script, runtime, streams, pools: BTreeMap::new(), addresses })
    }

    pub fn stream(&self, op: Op) -> &Stream {
        &self.streams[usize::from(op.stream)]
    }

    #[inline(always)]
    fn allocate(&mut self, owner: Owner, size: u64) -> Result<u64, Error> {
        let stream = &self.streams[usize::from(owner.stream)];
        let Some(pool) = owner.pool else { return stream.allocate(size) };
        if !self.pools.contains_key(&pool) {
            self.pools.insert(pool, self.runtime.private_pool()?);
        }
        self.pools[&pool].allocate(stream, size)
    }

    /// Serves what a pass has handed out, and returns the block's address.
    #[inline(always)]
    pub fn serve(&mut self, index: usize, op: Op) -> Result<u64, Error> {
        let slot = op.slot as usize;
        if op.is_free {
            // SAFETY: a trace frees each of its own allocations once, after its last use.
            unsafe { self.runtime.free(self.addresses[slot])? };
        } else {
            let owner = Owner { stream: op.stream, pool: self.script.trace.pool_of(index) };
            self.addresses[slot] = self.allocate(owner, op.size)?;
        }
        Ok(self.addresses[slot])
    }

    /// Serves a request, and frees it at once.
    fn touch(&mut self, Refusal { size, stream, pool, .. }: Refusal) -> Result<(), Error> {
        let address = self.allocate(Owner { stream, pool }, size)?;
        // SAFETY: it was allocated just now, and nothing uses it.
        unsafe { self.runtime.free(address) }
    }

    /// Hands each of the file's operations to `step`, which must `serve` it.
    pub fn play<E: From<Error>>(
        &mut self,
        with_refused: bool,
        mut step: impl FnMut(&mut Self, usize, Op) -> Result<(), E>,
    ) -> Result<(), Halt<E>> {
        let Script { trace, cues, .. } = self.script;
        let mut next = 0;
        let cues = cues.iter().map(|&(at, cue)| (at, Some(cue)));
        for (done, cue) in cues.chain([(trace.ops.len(), None)]) {
            for (index, op) in (next..).zip(&trace.ops[next..done]) {
                step(self, index, *op).map_err(|error| Halt {
                    done: index,
                    request: None,
                    error,
                })?;
            }
            next = done;
            let halt = |request| move |error: Error| Halt { done, request, error: error.into() };
            match cue {
                Some(Cue::Hold(request)) => {
                    self.touch(request).map_err(halt(Some(request)))?;
                    // It is reserved, but the job never asked for it.
                    self.runtime.reset_peaks();
                }
                Some(Cue::Refused(request)) if with_refused => {
                    self.touch(request).map_err(halt(Some(request)))?;
                }
                Some(Cue::End(pool)) => drop(self.pools.remove(&pool)),
                Some(Cue::Refused(_)) | None => {}
            }
        }
        Ok(())
    }

    /// Likewise for the frees of what `play` has left, each with the index of its allocation.
    pub fn clear<E>(
        &mut self,
        mut step: impl FnMut(&mut Self, usize, Op) -> Result<(), E>,
    ) -> Result<(), Halt<E>> {
        let Script { trace, leftovers, .. } = self.script;
        for done in leftovers.iter().map(|index| *index as usize) {
            let free = Op { is_free: true, ..trace.ops[done] };
            step(self, done, free).map_err(|error| Halt { done, request: None, error })?;
        }
        self.pools.clear();
        Ok(())
    }

    /// Plays and clears, without the request that failed.
    pub fn pass<E: From<Error>>(
        &mut self,
        mut step: impl FnMut(&mut Self, usize, Op) -> Result<(), E>,
    ) -> Result<(), Halt<E>> {
        self.play(false, &mut step)?;
        self.clear(step)
    }
}
