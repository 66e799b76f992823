//! Runs a program of pool operations on the mock, beside a model that knows only which blocks are
//! live and what they hold. A seeded test and a fuzz target supply the programs.
//!
//! Three things watch for faults: the model checks addresses and figures, kernels check each block's
//! contents in stream order, and the mock reports any race or stray access.

use tightfit::mock::{self, Graph};
use tightfit::{
    AllocatorKind, Buffer, Contents, DeviceErrorKind, Error, OutOfMemoryKind, PrivatePool, Report,
    Runtime, Slack, Stream, Tag,
};

const GRANULE: u64 = 4096;

struct Block {
    addr: u64,
    size: u64,
    pattern: [u8; 4],
    stream: Stream,
    tag: Option<usize>,
    /// `None` for a raw block.
    buffer: Option<Buffer<u8>>,
}

struct World {
    gpu: mock::Device,
    runtime: Runtime,
    ceiling: u64,
    /// Whether it is best-fit without guards, for which the model knows every figure.
    is_plain: bool,
    is_paged: bool,
    overflow: u64,
    /// None, or two.
    tags: Vec<Tag>,
    streams: [Stream; 3],
    private: Option<PrivatePool>,
    /// With the stream that each is launched on, and the address of the buffer that it reads.
    graphs: Vec<(Graph, Stream, Option<u64>)>,
    live: Vec<Block>,
    serial: u32,
}

fn queue(stream: &Stream) -> &mock::Stream {
    stream.backend().unwrap()
}

fn fill(stream: &Stream, &Block { addr, size, pattern, .. }: &Block) {
    queue(stream).launch("fill", move |memory| memory.fill(addr, size, pattern)).unwrap();
}

fn check(stream: &Stream, &Block { addr, size, pattern, .. }: &Block) {
    queue(stream)
        .launch("check", move |memory| assert!(memory.is_filled(addr, size, pattern)))
        .unwrap();
}

impl World {
    fn new([seed, mode, pages, slack]: [u8; 4]) -> Self {
        // The ceiling is either the runtime's limit or all that is left of a shared device.
        let (ceiling, is_limit) = (GRANULE * (32 << (mode >> 6)), mode & 1 == 0);
        let gpu = mock::Device::builder()
            .seed(seed.into())
            .granularity(GRANULE)
            .capacity(4096 * GRANULE)
            .build();
        let (kind, layers) = if pages < 128 { (0, 0) } else { (pages / 4 % 4, slack / 3 % 8) };
        let kind = AllocatorKind::ALL[usize::from(kind)];
        let is_paged = kind == AllocatorKind::BestFit && mode & 6 != 0;
        let overflow = if is_paged && seed % 3 == 0 { ceiling / 2 } else { 0 };
        let mut builder = Runtime::builder(gpu.clone())
            .overflow(overflow)
            .guard(layers & 1 != 0)
            .poison(layers & 2 != 0)
            .quarantine(if layers & 4 != 0 { ceiling / 4 } else { 0 })
            // A panic in a handler is ignored.
            .on_report(|report| {
                if !matches!(report, Report::Overflow(_)) {
                    eprintln!("a false report: {report}");
                    std::process::abort()
                }
            })
            .virtual_memory(mode & 6 != 0)
            .page_size(GRANULE * u64::from(1 + pages % 4))
            .slack(
                [Slack::Bytes(0), Slack::Percent(10.0), Slack::Unlimited][usize::from(slack % 3)],
            );
        if is_limit {
            builder = builder.limit(ceiling);
        } else {
            tightfit::backend::DeviceMemory::allocate(&gpu, 4096 * GRANULE - ceiling).unwrap();
        }
        let runtime = builder
            .preallocate(if mode & 56 == 0 { ceiling / 2 } else { 0 })
            .settings(&format!("allocator={kind}").parse().unwrap())
            .build()
            .unwrap();
        let streams = [(); 3].map(|()| runtime.stream().unwrap());
        if seed % 4 == 0 {
            streams[1..].iter().for_each(|stream| runtime.give_shard(stream));
        }
        let names = if is_paged && seed % 5 < 2 { &["a", "b"][..] } else { &[] };
        Self {
            tags: names.iter().map(|name| runtime.tag(name).unwrap()).collect(),
            overflow,
            is_paged,
            gpu,
            runtime,
            ceiling,
            is_plain: kind == AllocatorKind::BestFit && layers & 1 == 0,
            streams,
            private: None,
            graphs: Vec::new(),
            live: Vec::new(),
            serial: 0,
        }
    }

    fn in_use(&self) -> u64 {
        let size = |block: &Block| {
            let (size, least) = (
                self.runtime.allocation(block.addr).unwrap().allocated_size,
                block.size.next_multiple_of(256),
            );
            assert!(size == least || size > least && !self.is_plain);
            size
        };
        self.live.iter().map(size).sum()
    }

    /// Makes a call of the runtime, during which one backend call fails if `fault` says so.
    fn attempt<T>(
        &self,
        fault: Option<u8>,
        call: impl FnOnce() -> tightfit::Result<T>,
    ) -> Option<T> {
        let kind =
            |n: u8| [DeviceErrorKind::Failed, DeviceErrorKind::OutOfMemory][usize::from(n % 2)];
        fault.inspect(|&n| self.gpu.inject(u64::from(n / 2 % 16), kind(n)));
        let result = call();
        let struck = fault.is_some() && self.gpu.cancel_faults() == 0;
        match result {
            Ok(value) => return Some(value),
            Err(Error::Device(_) | Error::OutOfMemory(_) | Error::OutOfHostMemory(_)) if struck => {
            }
            Err(Error::OutOfMemory(report)) if self.overflow > 0 => {
                assert!(report.in_use <= self.in_use());
                assert!(
                    self.in_use() + report.held > 0
                        || report.requested + 8 * GRANULE > self.overflow,
                    "{report}"
                );
            }
            Err(Error::OutOfMemory(report)) => {
                assert_eq!(report.in_use, self.in_use());
                assert_eq!(report.in_use + report.held + report.free, report.ceiling);
                assert!(
                    report.ceiling <= self.ceiling || report.kind == OutOfMemoryKind::NeverFits
                );
                let is_empty = report.in_use + report.held == 0;
                let rounded =
                    report.requested + if self.is_plain { 0 } else { report.requested / 4 };
                assert!(!is_empty || rounded + 8 * GRANULE > self.ceiling, "{report}");
            }
            Err(error) => panic!("{error}"),
        }
        None
    }

    fn admit(
        &mut self,
        stream: &Stream,
        addr: u64,
        size: u64,
        buffer: Option<Buffer<u8>>,
    ) -> Block {
        assert!(
            self.live
                .iter()
                .all(|other| addr + size <= other.addr || other.addr + other.size <= addr)
        );
        let facts = self.runtime.allocation(addr).unwrap();
        assert_eq!(facts.requested_size, size);
        self.serial += 1;
        let block = Block {
            addr,
            size,
            pattern: self.serial.to_le_bytes(),
            stream: stream.clone(),
            tag: self.tags.iter().position(|tag| Some(tag.name()) == facts.tag.as_deref()),
            buffer,
        };
        fill(stream, &block);
        block
    }

    fn allocate(&mut self, stream: &Stream, size: u64, how: u8, fault: Option<u8>) {
        let align = if how & 48 == 0 { 256 << (how >> 6 << 1) } else { 256 };
        let made = self.attempt(fault, || match (how % 8, &self.private) {
            (0, Some(pool)) => Ok((pool.allocate_aligned(stream, size, align)?, None)),
            (0..4, _) => Ok((stream.allocate_aligned(size, align)?, None)),
            (7, _) if self.is_paged => {
                let mut buffer = stream.growable(1 << 17)?;
                buffer.resize(size as usize)?;
                Ok((buffer.address_for_write(stream)?, Some(buffer)))
            }
            _ => {
                let mut buffer = stream.uninit(size as usize)?;
                Ok((buffer.address_for_write(stream)?, Some(buffer)))
            }
        });
        if let Some((addr, buffer)) = made {
            assert!(addr.is_multiple_of(if buffer.is_some() { 256 } else { align }));
            let block = self.admit(stream, addr, size, buffer);
            self.live.push(block);
        }
    }

    fn read(&self, stream: &Stream, block: &Block) {
        match &block.buffer {
            Some(buffer) => drop(buffer.address_for_read(stream).unwrap()),
            None => {
                stream.wait_for(&block.stream).and_then(|()| stream.mark_use(block.addr)).unwrap()
            }
        }
        check(stream, block);
    }

    /// A growable buffer gets the new size, and any buffer may be written in two halves.
    fn rewrite(&mut self, stream: &Stream, index: usize, (size, fault): (u64, Option<u8>)) {
        self.serial += 1;
        if let Some(mut buffer) = self.live[index].buffer.take() {
            if buffer.max_len() > buffer.len() {
                self.attempt(fault, || buffer.resize(size as usize));
            }
            let len = buffer.len();
            if size.is_multiple_of(2) {
                let (mut left, mut right) = buffer.as_view_mut().split_at(len / 2).unwrap();
                left.fill_bytes(&self.streams[0], 1)
                    .and(right.fill_bytes(&self.streams[1], 2))
                    .unwrap();
            }
            (self.live[index].size, self.live[index].buffer) = (len as u64, Some(buffer));
        }
        let block = &mut self.live[index];
        if let Some(buffer) = &mut block.buffer {
            buffer.address_for_write(stream).unwrap();
            block.pattern = self.serial.to_le_bytes();
            fill(stream, block);
            // The runtime cannot see a launch, so putting it behind a write is the program's job.
            let readers = self.graphs.iter().filter(|(.., input)| *input == Some(block.addr));
            readers.for_each(|(_, reader, _)| reader.wait_for(stream).unwrap());
        }
    }

    fn free(&mut self, index: usize, fault: Option<u8>) {
        let block = self.live.swap_remove(index);
        self.read(&block.stream, &block);
        let freed = self.attempt(fault, || match block.buffer {
            Some(buffer) => {
                drop(buffer);
                Ok(())
            }
            // SAFETY: the block is live, and its last check is queued.
            None => unsafe { self.runtime.free(block.addr) },
        });
        assert!(freed.is_some(), "a free cannot fail");
    }

    /// Captures a graph that fills and checks two temporaries, and reads a buffer from outside.
    fn capture(&mut self, stream: &Stream, size: u64, outside: Option<usize>) {
        queue(stream).begin_capture().unwrap();
        for size in [size, size / 2 + 1] {
            if let Some(buffer) = self.attempt(None, || stream.uninit(size as usize)) {
                let block = self.admit(stream, buffer.address(), size, Some(buffer));
                check(stream, &block);
            }
        }
        if let Some(buffer) = outside.and_then(|index| self.live[index].buffer.as_ref()) {
            let (addr, len) = (buffer.address_for_read(stream).unwrap(), buffer.len());
            queue(stream).launch("peek", move |memory| drop(memory.read::<u8>(addr, len))).unwrap();
        }
        let input = outside.map(|index| self.live[index].addr);
        self.graphs.push((queue(stream).end_capture().unwrap(), stream.clone(), input));
    }

    /// Puts a tag or the whole pool to sleep, frees one of its blocks, and wakes it.
    fn nap(&mut self, tag: Option<usize>, how: u8, fault: Option<u8>) {
        let contents = if how & 1 == 0 { Contents::Keep } else { Contents::Discard };
        let (runtime, named) = (self.runtime.clone(), tag.map(|tag| self.tags[tag].clone()));
        // SAFETY: nothing is launched before the wake.
        let sleep = || unsafe {
            named.as_ref().map_or_else(|| runtime.sleep(contents), |t| t.sleep(contents))
        };
        let wake = || named.as_ref().map_or_else(|| runtime.wake(), Tag::wake);
        if self.attempt(fault.filter(|_| how & 2 == 0), sleep).is_none() {
            return;
        }
        named.iter().for_each(|tag| assert_eq!(tag.stats().reserved, 0));
        let sleeps = |block: &Block| tag.is_none() || block.tag == tag;
        if let Some(index) = self.live.iter().position(sleeps).filter(|_| how & 4 == 0) {
            let Block { addr, buffer, .. } = self.live.swap_remove(index);
            // SAFETY: the block is live, and nothing more is queued on it.
            buffer.map_or_else(|| unsafe { runtime.free(addr) }.unwrap(), drop);
        }
        if how & 8 == 0 {
            runtime.trim().unwrap();
        }
        fault.filter(|_| how & 2 != 0).inspect(|&n| _ = self.attempt(Some(n), wake));
        wake().unwrap();
        let discarded = self.live.iter_mut().filter(|b| sleeps(b) && contents == Contents::Discard);
        discarded.for_each(|block| block.pattern = [0; 4]);
    }

    fn step(&mut self, [op, a, b, c]: [u8; 4]) {
        let tag = Some(usize::from(a / 4 % 4)).filter(|&tag| tag < self.tags.len());
        let stream = &self.streams[usize::from(a % 4 % 3)];
        let stream = &tag.map_or(stream.clone(), |tag| stream.tagged(&self.tags[tag]).unwrap());
        let size = 1 + (u64::from(b) * 397 + u64::from(c)) / [1, 2, 4, 64][usize::from(a >> 6)];
        let index = (!self.live.is_empty()).then(|| usize::from(b) % self.live.len());
        let graph = (!self.graphs.is_empty()).then(|| usize::from(b) % self.graphs.len());
        let fault = (op >= 224).then_some(c);
        match (op % 32, index, graph) {
            (0, ..) => drop(self.attempt(fault, || self.runtime.trim())),
            (1, ..) if a < 128 => self.streams[usize::from(a % 3)] = self.runtime.stream().unwrap(),
            (1, ..) => self.private = (a < 192).then(|| self.runtime.private_pool().unwrap()),
            (2, ..) => self.capture(stream, size, index),
            (3, _, Some(graph)) => self.graphs[graph].0.launch().unwrap(),
            (4 | 5, _, Some(graph)) => drop(self.graphs.swap_remove(graph)),
            (6..=8, Some(index), _) => self.read(stream, &self.live[index]),
            (9, Some(index), _) => self.rewrite(stream, index, (size, fault)),
            (10..=19, Some(index), _) => self.free(index, fault),
            (20, ..) if c < 64 => self.runtime.give_shard(stream),
            (21, ..) if !self.tags.is_empty() => self.nap(tag, b, fault),
            (22, ..) if self.overflow > 0 => {
                tag.inspect(|&tag| self.tags[tag].set_cold(b < 192));
                // SAFETY: there is no other thread.
                self.attempt(fault, || unsafe { self.runtime.rebalance() });
            }
            _ => self.allocate(stream, size, c, fault),
        }
    }
}

/// Panics at the first fault. The first four bytes choose the settings, and each four after that
/// are one operation.
pub fn run(program: &[u8]) {
    let Some((settings, operations)) = program.as_chunks::<4>().0.split_first() else { return };
    let mut world = World::new(*settings);
    let others = world.gpu.usage().bytes - world.runtime.stats().reserved;
    let mut is_stale = false;
    for operation in operations.iter().take(1000) {
        world.step(*operation);
        let stats = world.runtime.stats();
        assert_eq!(world.runtime.audit(), Ok(()));
        assert_eq!(
            (stats.in_use, stats.live_allocations),
            (world.in_use(), world.live.len() as u64)
        );
        assert_eq!(stats.requested, world.live.iter().map(|block| block.size).sum::<u64>());
        // The driver's figure for its pool is stale once the call for it has failed.
        is_stale |=
            operation[0] >= 224 && world.runtime.allocator() == AllocatorKind::CudaMallocAsync;
        assert!(is_stale || stats.reserved + others == world.gpu.usage().bytes);
        assert!(stats.peak_reserved <= world.ceiling);
        assert_eq!(stats.host, world.gpu.usage().host_page_bytes);
        assert!(stats.in_use <= stats.peak_in_use);
    }
    (0..world.live.len()).for_each(|_| world.free(0, None));
    (world.graphs, world.private) = (Vec::new(), None);
    assert_eq!(world.gpu.check(), Ok(()));
    world.runtime.trim().unwrap();
    let usage = world.gpu.usage();
    assert_eq!((usage.bytes, usage.address_bytes, usage.host_page_bytes), (others, 0, 0));
}
