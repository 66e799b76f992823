//! Transfers and queues on a CUDA GPU, each beside the bare driver. Run with
//! `cargo bench --bench transfers`, and name parts such as `items` to run only those.

mod timing;

use std::cell::RefCell;
use std::time::Duration;

use cudarc::driver::{LaunchConfig, PushKernelArg, result};
use cudarc::nvrtc::Ptx;
use tightfit::{Array, Infeed, Runtime, Shape, Value, cuda};
use timing::{race, timed};

const ROUNDS: usize = 9;
const MIB: usize = 1 << 20;

/// The driver by itself, on streams and memory of its own.
struct Bare {
    streams: [std::sync::Arc<cudarc::driver::CudaStream>; 2],
    device: [u64; 2],
    pinned: [*mut u8; 2],
}

impl Bare {
    const SIZE: usize = 1024 * MIB;

    fn new(gpu: &cuda::Device) -> Self {
        let streams = [(); 2].map(|()| gpu.context().new_stream().unwrap());
        // SAFETY: plain allocations, which last until the process ends.
        let (device, pinned) = unsafe {
            let pinned = [(); 2].map(|()| result::malloc_host(Self::SIZE, 0).unwrap().cast::<u8>());
            pinned.iter().for_each(|start| start.write_bytes(1, Self::SIZE));
            ([(); 2].map(|()| result::malloc_sync(Self::SIZE).unwrap()), pinned)
        };
        Self { streams, device, pinned }
    }

    /// From its own pinned memory, or else from `other`. Call `wait` before using that again.
    fn upload(&self, len: usize, other: Option<&[u8]>) {
        // SAFETY: `len` is at most `SIZE`, and nothing else uses this memory.
        unsafe {
            let from = other.unwrap_or_else(|| std::slice::from_raw_parts(self.pinned[0], len));
            result::memcpy_htod_async(self.device[0], from, self.streams[0].cu_stream()).unwrap();
        }
    }

    fn download(&self, len: usize, other: Option<&mut [u8]>) {
        // SAFETY: as for an upload.
        unsafe {
            let to = other.unwrap_or_else(|| std::slice::from_raw_parts_mut(self.pinned[1], len));
            result::memcpy_dtoh_async(to, self.device[1], self.streams[1].cu_stream()).unwrap();
        }
    }

    fn wait(&self) {
        self.streams.iter().for_each(|stream| stream.synchronize().unwrap());
    }
}

/// One copy each way asked for, from its start until the host knows that it is done. The driver is
/// timed on its own pinned memory and on ours, since speed varies with where the pages lie.
fn pinned(runtime: &Runtime, bare: &Bare) {
    println!("| Pinned, GB/s | tightfit | cuMemcpyAsync | on our memory | share of the faster |");
    println!("|---|---|---|---|---|");
    let (up, down) = (runtime.upload_stream().unwrap(), runtime.download_stream().unwrap());
    for len in [16 * MIB, 64 * MIB, 1024 * MIB] {
        let (mut target, source) = (up.zeros::<u8>(len).unwrap(), down.zeros::<u8>(len).unwrap());
        let hosts = RefCell::new([(); 2].map(|()| up.host_pool().copy_of(&vec![1; len]).ok()));
        let copies = (1024 * MIB).div_ceil(len);
        let repeat = |copy: &mut dyn FnMut()| timed(|| (0..copies).for_each(|_| copy()));
        for (name, uploads, downloads) in
            [("up", true, false), ("down", false, true), ("both", true, true)]
        {
            let mut ours = || {
                let [from, to] = &mut *hosts.borrow_mut();
                let writing = from
                    .take_if(|_| uploads)
                    .map(|host| up.start_write(&mut target, host).unwrap());
                let reading =
                    to.take_if(|_| downloads).map(|host| down.start_read(host, &source).unwrap());
                writing.into_iter().for_each(|transfer| *from = Some(transfer.wait().unwrap()));
                reading.into_iter().for_each(|transfer| *to = Some(transfer.wait().unwrap()));
            };
            let theirs = |is_on_ours: bool| {
                let [from, to] = &mut *hosts.borrow_mut();
                uploads.then(|| bare.upload(len, from.as_deref().filter(|_| is_on_ours)));
                downloads.then(|| bare.download(len, to.as_deref_mut().filter(|_| is_on_ours)));
                bare.wait();
            };
            let times = race([
                &mut || repeat(&mut ours),
                &mut || repeat(&mut || theirs(false)),
                &mut || repeat(&mut || theirs(true)),
            ]);
            let bytes = copies * len * (usize::from(uploads) + usize::from(downloads));
            let [ours, own, borrowed] = times.map(|seconds| bytes as f64 / seconds / 1e9);
            let (size, share) = (len / MIB, 100.0 * ours / own.max(borrowed));
            println!("| {size} MiB {name} | {ours:.1} | {own:.1} | {borrowed:.1} | {share:.1}% |");
        }
    }
}

/// Four different arrays in a row, so that none is still in the processor's own caches.
fn pageable(runtime: &Runtime, bare: &Bare) {
    println!(
        "\n| Pageable, GB/s | tightfit | driver | the bus | share of the bus |\n|---|---|---|---|---|"
    );
    let stream = runtime.stream().unwrap();
    for len in [64 * MIB, 256 * MIB, 1024 * MIB] {
        let [mut own, mut other] = [(); 2].map(|()| [1, 2, 3, 4].map(|byte| vec![byte; len]));
        let mut buffer = stream.zeros::<u8>(len).unwrap();
        let up = race([
            &mut || {
                timed(|| {
                    own.iter().for_each(|host| stream.write(&mut buffer, host).unwrap());
                    stream.synchronize().unwrap();
                })
            },
            &mut || {
                timed(|| {
                    other.iter().for_each(|host| bare.upload(len, Some(host)));
                    bare.wait();
                })
            },
            &mut || timed(|| ((0..4).for_each(|_| bare.upload(len, None)), bare.wait()).1),
        ]);
        let down = race([
            &mut || timed(|| own.iter_mut().for_each(|host| stream.read(host, &buffer).unwrap())),
            &mut || timed(|| other.iter_mut().for_each(|host| bare.download(len, Some(host)))),
            &mut || timed(|| ((0..4).for_each(|_| bare.download(len, None)), bare.wait()).1),
        ]);
        for (name, times) in [("up", up), ("down", down)] {
            let [ours, theirs, bus] = times.map(|seconds| 4.0 * len as f64 / seconds / 1e9);
            let (size, share) = (len / MIB, 100.0 * ours / bus);
            println!("| {size} MiB {name} | {ours:.1} | {theirs:.1} | {bus:.1} | {share:.0}% |");
        }
    }
}

/// Push, pop and drop, all counted. The bare side only enqueues, in bursts that its queue can hold.
/// Beside that stands how long the GPU takes for such a copy, which no queue can beat.
fn small_items(runtime: &Runtime, bare: &Bare) {
    const ITEMS: usize = 4096;
    const BURST: usize = 256;
    println!("\n| 4 KiB items, µs each | tightfit | bare enqueue | times | bare, until done |");
    println!("|---|---|---|---|---|");
    let (stream, data) = (runtime.compute_stream().unwrap(), [1u8; 4096]);
    let item: Value<_> = Array::from_slice(&data, &[4096]).unwrap().into();
    let mut enqueue = || {
        let burst = || (timed(|| (0..BURST).for_each(|_| bare.upload(4096, None))), bare.wait()).0;
        (0..ITEMS / BURST).map(|_| burst()).sum()
    };
    let mut finish = || timed(|| ((0..ITEMS).for_each(|_| bare.upload(4096, None)), bare.wait()).1);
    for (depth, threaded) in [(256, true), (64, true), (8, true), (64, false), (2, false)] {
        let infeed = Infeed::new(runtime).unwrap();
        infeed.set_bounds(depth, u64::MAX).unwrap();
        let push = |count| (0..count).for_each(|_| infeed.push(&item).wait().unwrap());
        let pop = |count| (0..count).for_each(|_| drop(infeed.pop(&stream).wait().unwrap()));
        let mut ours = || {
            timed(|| {
                if threaded {
                    std::thread::scope(|scope| (scope.spawn(|| push(ITEMS)), pop(ITEMS)).1);
                } else {
                    (0..ITEMS / (depth / 2)).for_each(|_| (push(depth / 2), pop(depth / 2)).1);
                }
                stream.synchronize().unwrap();
            })
        };
        let [ours, theirs, done] = race([&mut ours, &mut enqueue, &mut finish])
            .map(|seconds| seconds * 1e6 / ITEMS as f64);
        let threads = if threaded { "two threads" } else { "one thread" };
        let times = ours / theirs;
        println!("| depth {depth}, {threads} | {ours:.2} | {theirs:.2} | {times:.2} | {done:.2} |");
    }
}

const SPIN: &str = "
.version 7.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 p_nanoseconds) {
    .reg .pred early;
    .reg .b64 end, now;
    ld.param.u64 end, [p_nanoseconds];
    mov.u64 now, %globaltimer;
    add.u64 end, end, now;
AGAIN:
    mov.u64 now, %globaltimer;
    setp.lt.u64 early, now, end;
    @early bra AGAIN;
    ret;
}";

/// 100 batches at depth 2, with a kernel that takes as long as a batch's copy.
fn overlap(runtime: &Runtime, gpu: &cuda::Device) {
    const BATCHES: u32 = 100;
    const LEN: usize = 64 * MIB;
    println!(
        "\n| 100 batches of 64 MiB, ms | pipelined | serial | share | memory taken when warm |\n|---|---|---|---|---|"
    );
    let kernel =
        gpu.context().load_module(Ptx::from_src(SPIN)).unwrap().load_function("spin").unwrap();
    let stream = cuda::Stream::try_from(runtime.compute_stream().unwrap()).unwrap();
    let compute = |time: Duration| {
        let one = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the kernel takes one 64-bit value, and touches no memory.
        unsafe { stream.cuda().launch_builder(&kernel).arg(&(time.as_nanos() as u64)).launch(one) }
            .unwrap();
    };
    let (data, shape) = (vec![1u8; LEN], Shape::of::<u8>(&[LEN]).unwrap().into());
    let batch: Value<_> = Array::from_slice(&data, &[LEN]).unwrap().into();
    for (name, in_place) in [("pinned slots", true), ("pageable batches", false)] {
        let infeed = Infeed::new(runtime).unwrap();
        let push = || match in_place {
            true => infeed.reserve(&shape).wait().unwrap().commit().unwrap(),
            false => infeed.push(&batch).wait().unwrap(),
        };
        let consume = |time| (infeed.pop(&stream).wait().unwrap(), compute(time)).1;
        let serial = |time| {
            timed(|| {
                (0..BATCHES).for_each(|_| (push(), consume(time), stream.synchronize().unwrap()).2)
            })
        };
        let [copies] = race([&mut || serial(Duration::ZERO)]);
        let time = Duration::from_secs_f64(copies) / BATCHES;
        let mut pipelined = || {
            timed(|| {
                std::thread::scope(|scope| {
                    scope.spawn(|| (0..BATCHES).for_each(|_| push()));
                    (0..BATCHES).for_each(|_| consume(time));
                });
                stream.synchronize().unwrap();
            })
        };
        let acquisitions = || runtime.device_usage().unwrap().acquisitions;
        pipelined();
        let before = acquisitions();
        let [ours, theirs] =
            race([&mut pipelined, &mut || serial(time)]).map(|seconds| seconds * 1e3);
        println!(
            "| {name} | {ours:.0} | {theirs:.0} | {:.3} | {} times |",
            ours / theirs,
            acquisitions() - before
        );
    }
}

/// Downloaded memory would be many times slower to read if it were write-combined.
fn host_reads(runtime: &Runtime) {
    let stream = runtime.stream().unwrap();
    let plain = vec![1u64; 64 * MIB];
    let downloaded =
        stream.start_download(&stream.upload(&plain).unwrap()).unwrap().wait().unwrap();
    let sum = |values: &[u64]| {
        timed(|| assert_eq!(std::hint::black_box(values).iter().sum::<u64>(), 64 << 20))
    };
    let [pinned, plain] =
        race([&mut || sum(&downloaded), &mut || sum(&plain)]).map(|s| (512 * MIB) as f64 / s / 1e9);
    println!("\n| Reading on one thread | GB/s |\n|---|---|");
    println!("| Downloaded pinned memory | {pinned:.1} |\n| A `Vec` | {plain:.1} |");
}

type Part<'a> = &'a dyn Fn(&Runtime);

fn main() -> tightfit::Result<()> {
    let gpu = cuda::Device::new(0)?;
    let fresh = || Runtime::builder(gpu.clone()).ignore_environment().build();
    let bare = Bare::new(&gpu);
    let parts: [(_, Part); 5] = [
        ("pinned", &|runtime| pinned(runtime, &bare)),
        ("pageable", &|runtime| pageable(runtime, &bare)),
        ("items", &|runtime| small_items(runtime, &bare)),
        ("overlap", &|runtime| overlap(runtime, &gpu)),
        ("reads", &host_reads),
    ];
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let names = parts.map(|(name, _)| name);
    if let Some(word) = wanted.iter().find(|word| !names.contains(&word.as_str())) {
        eprintln!("unknown part '{word}': use {}", names.join(", "));
        std::process::exit(2);
    }
    for (name, measure) in parts {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            measure(&fresh()?);
        }
    }
    Ok(())
}
