//! Eight threads and streams near the limit, with every byte checked: page moves, trims, queues,
//! overflow, growth, pages that another process fills, and a graph whose memory sleeps.
#![cfg(target_os = "linux")]

use std::collections::VecDeque;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tightfit::framework::Framework;
use tightfit::{
    Array, Buffer, ByteSize, Contents, Error, HostBuffer, HostPools, Report, Runtime, Stream,
    Transfer, mib, mock,
};

use crate::importer::Importer;
use crate::rig::{Cuda, Rig};

const THREADS: u64 = 8;

/// What happened, so that a run which never got near the limit cannot pass.
#[derive(Debug, Default)]
struct Tally {
    bytes_checked: AtomicU64,
    items_checked: AtomicU64,
    out_of_memory: AtomicU64,
    trims_of_moved_pages: AtomicU64,
    graph_launches: AtomicU64,
    resizes: AtomicU64,
    shares: AtomicU64,
    wakes: AtomicU64,
}

struct Soak {
    importer: Importer,
    runtime: Runtime,
    largest: usize,
    /// Buffers with the byte that fills each. Any thread may take any.
    shelf: Mutex<Vec<(Buffer<u8>, u8)>>,
    tally: Tally,
}

struct Worker {
    stream: Stream,
    rng: fastrand::Rng,
    downloads: VecDeque<(Transfer<HostBuffer<u8>>, u8)>,
}

fn is_all(bytes: &[u8], expected: u8) -> bool {
    bytes.iter().fold(0, |wrong, byte| wrong | (byte ^ expected)) == 0
}

/// An item's length follows from its byte. Some are small and some large.
fn item_len(byte: u8) -> usize {
    1 + 700 * usize::from(byte)
}

impl Soak {
    fn take(&self, rng: &mut fastrand::Rng) -> Option<(Buffer<u8>, u8)> {
        let mut shelf = self.shelf.lock().unwrap();
        let index = rng.choice(0..shelf.len())?;
        Some(shelf.swap_remove(index))
    }

    fn check_downloads(&self, worker: &mut Worker, keep: usize) {
        let excess = worker.downloads.len().saturating_sub(keep);
        for (transfer, byte) in worker.downloads.drain(..excess) {
            let bytes = transfer.wait().unwrap();
            assert!(is_all(&bytes, byte), "a buffer has a wrong byte");
            self.tally.bytes_checked.fetch_add(bytes.len() as u64, Relaxed);
        }
    }

    /// The buffer is dropped with its download in flight.
    fn retire_one(&self, worker: &mut Worker) {
        if let Some((buffer, byte)) = self.take(&mut worker.rng) {
            worker.downloads.push_back((worker.stream.start_download(&buffer).unwrap(), byte));
        }
        self.check_downloads(worker, 2);
    }

    /// A buffer that grows and shrinks, and keeps its first bytes throughout.
    fn grow(&self, Worker { stream, rng, .. }: &mut Worker, byte: u8) -> tightfit::Result<()> {
        let mut buffer = stream.growable(self.largest)?;
        for _ in 0..4 {
            let (old, new) = (buffer.len(), rng.usize(1..self.largest));
            buffer.resize(new)?;
            if let Some(mut added) = buffer.view_mut(old..) {
                added.fill_bytes(stream, byte)?;
            }
            self.tally.resizes.fetch_add(1, Relaxed);
        }
        self.shelf.lock().unwrap().push((buffer, byte));
        Ok(())
    }

    /// A buffer that is filled by the importer.
    fn share(&self, Worker { stream, rng, .. }: &mut Worker, byte: u8) -> tightfit::Result<()> {
        let mut buffer = stream.uninit::<u8>(rng.usize(1..self.largest))?;
        let (framework, addr) =
            (Framework::new(self.runtime.clone()), buffer.address_for_write(stream)?);
        let id = self.runtime.allocation(addr).unwrap().id;
        let (offset, mut pages) = (framework.shared_layout(addr, id)?.offset, Vec::new());
        for index in 0.. {
            let (file, size) = match framework.export_page(addr, id, index) {
                Ok(Some(page)) => page,
                Ok(None) => break,
                Err(error) if error.to_string().contains("a host page") => return Ok(()),
                Err(error) => return Err(error),
            };
            // SAFETY: the descriptor is new.
            pages.push((unsafe { OwnedFd::from_raw_fd(file) }, size));
        }
        // The memory's last user may still be running.
        stream.synchronize()?;
        self.importer.fill(&pages, (offset, buffer.size()), byte);
        self.tally.shares.fetch_add(1, Relaxed);
        self.shelf.lock().unwrap().push((buffer, byte));
        Ok(())
    }

    fn step(&self, worker: &mut Worker) -> tightfit::Result<()> {
        let Worker { stream, rng, .. } = worker;
        let (infeed, outfeed, byte) = (self.runtime.infeed()?, self.runtime.outfeed()?, rng.u8(..));
        match rng.u32(..200) {
            0 => {
                let mapped: u64 = self.runtime.regions().iter().map(|region| region.size).sum();
                let stats = self.runtime.stats();
                let has_moved = mapped > stats.reserved + stats.host;
                self.tally.trims_of_moved_pages.fetch_add(has_moved.into(), Relaxed);
                self.runtime.trim()?;
            }
            1..5 => self.grow(worker, byte)?,
            5..7 => self.share(worker, byte)?,
            7..90 => {
                let most = self.largest >> rng.u32(..6);
                let mut buffer = stream.uninit(rng.usize(1..most))?;
                stream.fill_bytes(&mut buffer, byte)?;
                self.shelf.lock().unwrap().push((buffer, byte));
            }
            90..120 => {
                let Some((old, byte)) = self.take(rng) else { return Ok(()) };
                let mut new = stream.uninit(old.len())?;
                stream.copy(&mut new, &old)?;
                self.shelf.lock().unwrap().push((new, byte));
            }
            120..140 => {
                let bytes = vec![byte; item_len(byte)];
                infeed.push(&Array::from_slice(&bytes, &[bytes.len()])?.into()).now()?;
            }
            140..155 => outfeed.push(&infeed.pop(stream).now()?).now()?,
            155..170 => {
                let item = outfeed.pop().now()?.into_arrays().next().unwrap();
                let (bytes, byte) = (item.bytes(), item.bytes()[0]);
                assert!(is_all(bytes, byte) && bytes.len() == item_len(byte), "an item is wrong");
                self.tally.items_checked.fetch_add(1, Relaxed);
            }
            _ => self.retire_one(worker),
        }
        Ok(())
    }

    fn work(&self, worker: &mut Worker, mut goes_on: impl FnMut() -> bool) {
        while goes_on() {
            match self.step(worker) {
                Ok(()) | Err(Error::WouldBlock) => {}
                Err(Error::OutOfMemory(_)) => {
                    self.tally.out_of_memory.fetch_add(1, Relaxed);
                    (0..8).for_each(|_| self.retire_one(worker));
                }
                Err(error) => panic!("{error}"),
            }
        }
        self.check_downloads(worker, 0);
    }
}

/// Runs while `goes_on`, which each thread asks with its number of steps. `watch` is called now and then.
fn soak(
    (rig, importer): (&dyn Rig, Importer),
    limit: u64,
    goes_on: impl Fn(u64) -> bool + Sync,
    mut watch: impl FnMut(&Runtime),
) {
    let host = HostPools::builder().cache_cap(limit).cache_grows(false).power_of_two(true);
    let builder = rig.builder().limit(limit).overflow(limit / 8).host_settings(host);
    let only_overflow =
        |report: &Report| assert!(matches!(report, Report::Overflow(_)), "{report}");
    let runtime = builder.on_report(only_overflow).build().unwrap();
    let mut workers = (0..THREADS).map(|seed| Worker {
        stream: runtime.stream().unwrap(),
        rng: fastrand::Rng::with_seed(seed),
        downloads: VecDeque::new(),
    });
    let (mut own, others) = (workers.next().unwrap(), workers.collect::<Vec<_>>());
    let (stream, len) = (own.stream.clone(), limit as usize / 64);
    let tag = runtime.tag("graph").unwrap();
    let [mut input, mut output] =
        [(); 2].map(|()| stream.tagged(&tag).unwrap().zeros::<u8>(len).unwrap());
    stream.synchronize().unwrap();
    let graph = rig.capture(&stream, &mut || {
        let mut temporary = stream.uninit(len).unwrap();
        stream
            .copy(&mut temporary, &input)
            .and_then(|()| stream.copy(&mut output, &temporary))
            .unwrap();
    });
    let (shelf, tally) = Default::default();
    let soak = &Soak { importer, runtime, largest: limit as usize / 16, shelf, tally };
    std::thread::scope(|scope| {
        for mut worker in others {
            let (mut steps, goes_on) = (1.., &goes_on);
            scope.spawn(move || soak.work(&mut worker, || goes_on(steps.next().unwrap())));
        }
        let mut steps = 0;
        soak.work(&mut own, || {
            steps += 1;
            if steps % 50 == 0 {
                watch(&soak.runtime);
                // The others take its memory while it sleeps, so it may have to try again.
                match tag.wake() {
                    Err(Error::OutOfMemory(_)) => return goes_on(steps),
                    woken => woken.unwrap(),
                }
                soak.tally.wakes.fetch_add(u64::from(steps > 50), Relaxed);
                graph();
                // The input is the one from before the sleep.
                let byte = soak.tally.graph_launches.fetch_add(1, Relaxed) as u8;
                assert!(is_all(&stream.download(&output).unwrap(), byte), "the graph went wrong");
                stream.fill_bytes(&mut input, byte.wrapping_add(1)).unwrap();
                // SAFETY: only the graph reaches the tag by address, and only this thread launches it.
                unsafe { tag.sleep(Contents::Keep) }.unwrap();
            }
            goes_on(steps)
        });
    });
    let Soak { runtime, tally, .. } = soak;
    println!("{tally:?}\n{}", runtime.stats());
    let counts = [
        &tally.bytes_checked,
        &tally.items_checked,
        &tally.out_of_memory,
        &tally.trims_of_moved_pages,
        &tally.resizes,
        &tally.shares,
        &tally.wakes,
    ];
    assert!(runtime.stats().peak_host > 0);
    assert!(counts.iter().all(|count| count.load(Relaxed) > 0));
    assert_eq!(runtime.audit(), Ok(()));
    let peak = runtime.device_usage().unwrap().peak_bytes;
    assert!(peak <= limit, "the driver gave {peak} bytes");
}

#[test]
fn briefly_on_the_mock() {
    let gpu = mock::Device::builder().granularity(4096).build();
    Importer::in_thread(&gpu, |importer| {
        soak((&gpu, importer), mib(2), |steps| steps < 1500, |_| ())
    });
    assert_eq!(gpu.check(), Ok(()));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn briefly_on_cuda() {
    Importer::in_process(|importer| {
        soak((&Cuda::new(), importer), mib(512), |steps| steps < 1500, |_| ())
    });
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn for_three_minutes_on_cuda() {
    Importer::in_process(stays_level);
}

fn stays_level(importer: Importer) {
    const MINUTE: Duration = Duration::from_secs(60);
    let resident = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        kib.trim().trim_end_matches(" kB").parse::<u64>().unwrap() << 10
    };
    // For each minute, the most host memory, addresses and open files.
    let (gpu, start, mut peaks) = (Cuda::new(), Instant::now(), [[0; 3]; 3]);
    soak(
        (&gpu, importer),
        mib(512),
        |_| start.elapsed() < 3 * MINUTE,
        |runtime| {
            let usage = runtime.device_usage().unwrap();
            let [host, addresses, files] =
                &mut peaks[(start.elapsed().as_secs() as usize / 60).min(2)];
            *host = resident().max(*host);
            *addresses = usage.address_bytes.max(*addresses);
            *files = (std::fs::read_dir("/proc/self/fd").unwrap().count() as u64).max(*files);
        },
    );
    for (minute, [host, addresses, files]) in (1..).zip(peaks) {
        let [host, addresses] = [host, addresses].map(ByteSize);
        println!("minute {minute}: host {host}, addresses {addresses}, {files} open files");
    }
    let ([first, second, last], is_flat) =
        (peaks, |early: u64, late: u64| late <= early + early / 4);
    assert!((0..3).all(|kind| is_flat(first[kind].max(second[kind]), last[kind])));
}
