//! A runtime under PyTorch's rules: programs that are right under its own allocator stay right.

#[cfg(unix)]
mod sharing;
mod streams;

use std::sync::Arc;

use tightfit::backend::DeviceStream;
use tightfit::framework::{Framework, FrameworkStream, Pinned};
use tightfit::{
    AllocatorKind, DeviceErrorKind, Error, OutOfMemoryKind, PrivatePool, Runtime, RuntimeBuilder,
    Slack, mib, mock,
};

use crate::rig::{eventually, out_of_memory};

const SIZE: u64 = mib(2);
const KINDS: [AllocatorKind; 4] = [
    AllocatorKind::BestFit,
    AllocatorKind::Region,
    AllocatorKind::CudaMalloc,
    AllocatorKind::CudaMallocAsync,
];

struct Torch {
    gpu: mock::Device,
    runtime: Runtime,
    framework: Framework,
}

struct Queue(mock::Stream, FrameworkStream);

impl Torch {
    fn new(configure: impl FnOnce(RuntimeBuilder) -> RuntimeBuilder) -> Self {
        let gpu = mock::Device::new();
        let runtime = configure(Runtime::builder(gpu.clone()).alignment(512)).build().unwrap();
        Self { gpu, framework: Framework::new(runtime.clone()), runtime }
    }

    fn stream(&self, is_permanent: bool) -> Queue {
        let queue = self.gpu.stream();
        Queue(queue.clone(), self.framework.stream(Arc::new(queue), is_permanent).unwrap())
    }

    /// A block, with a write of `byte` queued on it.
    fn full(&self, on: &Queue, pool: Option<&PrivatePool>, size: u64, byte: u8) -> u64 {
        let addr = self.framework.allocate(&on.1, pool, size).unwrap();
        on.0.launch("fill", move |memory| memory.fill(addr, size, [byte; 4])).unwrap();
        addr
    }

    fn free(&self, addr: u64) {
        // SAFETY: the tests free only their own blocks.
        unsafe { self.framework.free(addr) }.unwrap();
    }

    fn finish(&self) {
        assert_eq!((self.gpu.check(), self.runtime.audit()), (Ok(()), Ok(())));
    }
}

/// Queues a kernel that loses the device unless both ends of the block hold `byte`.
fn expect(on: &mock::Stream, addr: u64, size: u64, byte: u8) {
    let kernel = move |memory: &mut mock::Memory<'_>| {
        assert_eq!([addr, addr + size - 1].map(|at| memory.read::<u8>(at, 1)[0]), [byte; 2]);
    };
    on.launch("expect", kernel).unwrap();
}

fn wait(waiter: &mock::Stream, on: &mock::Stream) {
    waiter.wait(&*on.record().unwrap()).unwrap();
}

/// The mock gives a destroyed stream's handle to the next.
fn assert_destroyed(torch: &Torch, stream: Queue) {
    let handle = stream.0.id();
    drop(stream);
    assert_eq!(torch.gpu.stream().id(), handle, "the runtime has kept the stream");
}

#[test]
fn a_restored_pool_has_its_blocks_again_and_gives_out_only_the_rest() {
    let kinds = KINDS.map(|kind| (kind, false));
    for (kind, is_guarded) in kinds.into_iter().chain([(AllocatorKind::BestFit, true)]) {
        let torch = Torch::new(|builder| builder.allocator(kind).guard(is_guarded));
        let (a, b, user) = (torch.stream(true), torch.stream(false), torch.stream(true));
        let pool = torch.runtime.private_pool().unwrap();
        let sizes = [(&a, 100), (&a, mib(3)), (&a, 5000), (&b, mib(5)), (&a, mib(3))];
        let blocks = sizes.map(|(on, size)| torch.full(on, Some(&pool), size, 1));
        torch.full(&a, None, 100, 0);
        torch.free(blocks[1]);
        let mut kept = [0, 2, 3, 4].map(|index| (blocks[index], sizes[index].1));
        kept.sort_unstable();
        let checkpoint = torch.framework.checkpoint(&pool);
        assert!(checkpoint.addresses().eq(kept.map(|(addr, _)| addr)), "{kind}");

        // All or nothing, while the last of them is in the way.
        kept[..3].iter().for_each(|(addr, _)| torch.free(*addr));
        assert!(matches!(torch.framework.restore(&pool, &checkpoint), Err(Error::Unsupported(_))));
        assert_eq!(torch.runtime.stats().live_allocations, 2);
        torch.framework.record_stream(kept[3].0, &user.1).unwrap();
        torch.free(kept[3].0);
        torch.free(torch.full(&a, Some(&pool), mib(4), 2));
        torch.runtime.trim().unwrap();

        torch.framework.restore(&pool, &checkpoint).unwrap();
        for (addr, size) in kept {
            assert_eq!(torch.runtime.allocation(addr).unwrap().requested_size, size, "{kind}");
            assert_eq!(torch.framework.private_pool_of(addr), Some(pool.id()));
        }
        let next = torch.full(&a, Some(&pool), mib(3), 3);
        assert!(kept.iter().all(|&(addr, size)| addr + size <= next || next + mib(3) <= addr));
        torch.finish();
    }
}

#[test]
fn the_frameworks_blocks_are_counted_apart_and_by_size() {
    let torch = Torch::new(|builder| builder);
    let stream = torch.stream(true);
    let raw = torch.runtime.stream().unwrap().allocate(mib(4)).unwrap();
    let [_, large] = [100, mib(1) + 1].map(|size| torch.full(&stream, None, size, 1));
    torch.free(large);
    // SAFETY: it is refused.
    assert_eq!(unsafe { torch.framework.free(raw) }, Err(Error::UnknownAddress(raw)));
    let [all, small, large] = torch.framework.figures().usage;
    assert_eq!((all.blocks.now, all.blocks.total, all.requested.peak), (1, 2, mib(1) + 101));
    assert_eq!((small.in_use.now, large.in_use.now, large.in_use.peak), (512, 0, mib(1) + 512));
    torch.runtime.reset_peaks();
    let figures = torch.framework.figures();
    assert_eq!(figures.usage[0].in_use.peak, 512);
    assert_eq!(figures.regions.now, torch.runtime.regions().len() as u64);
    torch.finish();
}

#[test]
fn a_limit_of_zero_serves_nothing_and_can_be_lifted() {
    let torch = Torch::new(|builder| builder);
    let stream = torch.stream(true);
    torch.free(torch.full(&stream, None, 1, 1));
    torch.framework.set_limit(0).unwrap();
    let failure = out_of_memory(torch.framework.allocate(&stream.1, None, 1));
    assert_eq!((failure.kind, torch.runtime.stats().reserved), (OutOfMemoryKind::NeverFits, 0));
    torch.framework.set_limit(SIZE).unwrap();
    torch.full(&stream, None, SIZE, 1);
    torch.finish();
}

#[test]
fn pinned_memory_waits_for_each_recorded_stream_and_graph() {
    let torch = Torch::new(|builder| builder);
    let pinned = Pinned::new(torch.runtime.host_pools().pinned(None));
    let (a, b) = (torch.stream(true), torch.stream(false));
    // SAFETY: each block is the test's.
    let free = |addr| unsafe { pinned.free(addr) }.unwrap();
    let is_reused = |addr| {
        torch.finish();
        let next = pinned.allocate(mib(3) as usize).unwrap();
        free(next);
        next == addr && pinned.figures()[0].now == 0
    };
    let block = pinned.allocate(mib(3) as usize).unwrap();
    [&a, &b, &b].iter().for_each(|user| pinned.record_stream(block, &user.1).unwrap());
    let holds = [a.0.hold(), b.0.hold()];
    free(block);
    assert_destroyed(&torch, b);
    for hold in holds {
        assert!(!is_reused(block));
        drop(hold);
    }
    pinned.trim().unwrap();
    assert_eq!((pinned.figures()[1].now, pinned.pool().stats().reserved), (0, 0));

    let block = pinned.allocate(mib(3) as usize).unwrap();
    a.0.begin_capture().unwrap();
    pinned.record_stream(block, &a.1).unwrap();
    let graph = a.0.end_capture().unwrap();
    free(block);
    pinned.trim().unwrap();
    assert_eq!(pinned.pool().stats().reserved, mib(3), "not rounded to a power of two");
    drop(graph);
    assert!(is_reused(block));
    assert_eq!(pinned.record_stream(8, &a.1), Err(Error::UnknownAddress(8)));
}
