//! A framework's pinned host memory. The framework copies by itself, and says which streams did.

use alloc::vec::Vec;

use hashbrown::HashMap;

use super::stream::{FrameworkStream, Held, Leases};
use crate::base::error::{Error, Result};
use crate::base::sync::Lock;
use crate::base::tally::Tally;
use crate::handles::stream::Stream;
use crate::host::{HostBuffer, HostPool};
use crate::order::timeline::{Capture, Fence, unless_capturing};
use crate::pool::Users;

struct Block {
    buffer: HostBuffer<u8>,
    users: Vec<(Stream, Option<Held>)>,
    graphs: Vec<Capture>,
}

#[derive(Default)]
struct State {
    live: HashMap<u64, Block>,
    pending: Vec<(HostBuffer<u8>, Users)>,
    /// Of live and pending ones together.
    blocks: Tally,
    bytes: Tally,
}

/// Any device's streams may use its blocks.
pub struct Pinned {
    pool: HostPool,
    state: Lock<State>,
    leases: Leases,
}

impl Pinned {
    pub fn new(pool: HostPool) -> Self {
        Self { pool, state: Lock::default(), leases: Leases::default() }
    }

    pub fn pool(&self) -> &HostPool {
        &self.pool
    }

    /// Zero bytes give address 0.
    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        if bytes == 0 {
            return Ok(0);
        }
        self.reclaim(|fence| _ = fence.poll());
        let mut buffer = match self.pool.uninit::<u8>(bytes) {
            Err(Error::OutOfHostMemory(_)) => self.trim().and_then(|_| self.pool.uninit(bytes)),
            other => other,
        }?;
        let addr = buffer.as_mut_ptr().expose_provenance() as u64;
        self.state.with(|state| {
            state.blocks.add(1);
            state.bytes.add(bytes as u64);
            state.live.insert(addr, Block { buffer, users: Vec::new(), graphs: Vec::new() });
        });
        Ok(addr)
    }

    /// The block is reused only behind what `user` has queued by its free, and once the graph that
    /// `user` is capturing now is gone.
    pub fn record_stream(&self, addr: u64, user: &FrameworkStream) -> Result<()> {
        let mut entry = Some((user.stream.clone(), user.lease()?));
        let recorded = user.stream.capture().and_then(|mut graph| {
            self.state.with(|state| {
                let block = state.live.get_mut(&addr).ok_or(Error::UnknownAddress(addr))?;
                let is_new = block.users.iter().all(|(known, _)| *known != user.stream);
                block.users.extend(entry.take_if(|_| is_new && graph.is_none()));
                let is_new = |new: &mut Capture| block.graphs.iter().all(|old| old.id != new.id);
                let graph = graph.take_if(is_new);
                block.graphs.extend(graph);
                Ok(())
            })
        });
        self.leases.end(entry.and_then(|(_, lease)| lease));
        recorded
    }

    /// # Safety
    ///
    /// If a live block starts at `addr`, it is the caller's, and only recorded streams still use it.
    pub unsafe fn free(&self, addr: u64) -> Result<()> {
        let block = self.state.with(|state| state.live.remove(&addr));
        let Block { buffer, users, graphs } = block.ok_or(Error::UnknownAddress(addr))?;
        let fences: Vec<Fence> = users.iter().map(|(stream, _)| stream.timeline.fence()).collect();
        // Now, so that they stand behind no later work. What fails is asked again at the next poll.
        fences.iter().for_each(|fence| _ = fence.record());
        self.leases.end(users.into_iter().filter_map(|(_, lease)| lease));
        self.state.with(|state| state.pending.push((buffer, Users { fences, graphs })));
        self.reclaim(|_| ());
        Ok(())
    }

    /// See [`Framework::after_capture`](super::Framework::after_capture).
    pub fn after_capture(&self) {
        self.leases.retry();
    }

    /// Advances the fences of pending blocks, and gives those that are then done back to the pool.
    fn reclaim(&self, advance: impl Fn(&Fence)) {
        let fences = |state: &mut State| -> Vec<Fence> {
            Fence::latest(state.pending.iter().flat_map(|(_, users)| &users.fences))
        };
        self.state.with(fences).iter().for_each(advance);
        let done: Vec<_> = self.state.with(|state| {
            let done: Vec<_> =
                state.pending.extract_if(.., |(_, users)| users.are_done()).collect();
            state.blocks.now -= done.len() as u64;
            state.bytes.now -= done.iter().map(|(buffer, _)| buffer.len() as u64).sum::<u64>();
            done
        });
        drop(done);
    }

    /// Waits for the copies of freed blocks, and trims the pool.
    pub fn trim(&self) -> Result<u64> {
        self.reclaim(|fence| _ = unless_capturing(fence.synchronize()));
        self.pool.trim()
    }

    /// The blocks that are live or still in use, and their bytes. Then the whole pool's regions, and theirs.
    pub fn figures(&self) -> [Tally; 4] {
        let [regions, reserved] = self.pool.tallies();
        self.state.with(|state| [state.blocks, state.bytes, regions, reserved])
    }

    pub fn reset_peaks(&self) {
        self.state.with(|state| [&mut state.blocks, &mut state.bytes].map(Tally::reset_peak));
        self.pool.reset_peaks();
    }
}
