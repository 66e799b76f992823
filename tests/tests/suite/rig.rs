//! What a test needs from a backend beyond the traits, so that it can be written once for both.

use std::any::Any;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg, sys};
use cudarc::nvrtc::Ptx;
use tightfit::backend::DeviceMemory;
use tightfit::{Buffer, Error, OutOfMemory, Report, Runtime, RuntimeBuilder, Stream, cuda, mock};

pub trait Rig: Sync {
    fn builder(&self) -> RuntimeBuilder;

    fn device(&self) -> &dyn DeviceMemory;

    /// Stalls the stream until the result is dropped.
    fn hold(&self, stream: &Stream) -> Box<dyn Any + Send>;

    /// Captures what `work` queues. The result launches the graph, and destroys it when dropped.
    fn capture(&self, stream: &Stream, work: &mut dyn FnMut()) -> Box<dyn Fn()>;

    /// Queues a fill of raw memory.
    fn fill(&self, stream: &Stream, addr: u64, size: u64, byte: u8);

    /// Queues a kernel that writes one byte.
    fn poke(&self, stream: &Stream, addr: u64, byte: u8);

    /// Queues a kernel that doubles `len` floats.
    fn double(&self, stream: &Stream, to: u64, from: u64, len: u32);
}

/// Declares each named function of the enclosing module as a test on the mock and on CUDA.
macro_rules! on_both {
    ($($test:ident),+ $(,)?) => {
        mod on_mock {$(
            #[test]
            fn $test() {
                for seed in 0..3 {
                    let gpu = tightfit::mock::Device::builder().seed(seed).build();
                    super::$test(&gpu);
                    assert_eq!(gpu.check(), Ok(()));
                }
            }
        )+}
        mod on_cuda {$(
            #[test]
            #[ignore = "needs a CUDA GPU"]
            fn $test() {
                let gpu = crate::rig::Cuda::new();
                super::$test(&gpu);
                gpu.device.context().synchronize().unwrap();
            }
        )+}
    };
}

pub(crate) use on_both;

/// A runtime, and a stream on it.
pub fn start(builder: RuntimeBuilder) -> (Runtime, Stream) {
    let runtime = builder.build().unwrap();
    let stream = runtime.stream().unwrap();
    (runtime, stream)
}

pub fn queue(stream: &Stream) -> &mock::Stream {
    stream.backend().unwrap()
}

#[track_caller]
pub fn out_of_memory<T: std::fmt::Debug>(result: tightfit::Result<T>) -> OutOfMemory {
    match result {
        Err(Error::OutOfMemory(report)) => *report,
        other => panic!("expected to run out of memory, got {other:?}"),
    }
}

/// Frees a raw block that the test is done with.
pub fn free(runtime: &Runtime, addr: u64) {
    // SAFETY: tests free only their own blocks, after queueing all their work on them.
    unsafe { runtime.free(addr) }.unwrap();
}

/// Whether every byte of a buffer is `byte`.
pub fn holds(stream: &Stream, buffer: &Buffer<u8>, byte: u8) -> bool {
    stream.download(buffer).unwrap() == vec![byte; buffer.len()]
}

/// Collects a runtime's reports.
#[derive(Clone, Default)]
pub struct Reports(Arc<Mutex<Vec<Report>>>);

impl Reports {
    pub fn attach(&self, builder: RuntimeBuilder) -> RuntimeBuilder {
        let sink = self.0.clone();
        builder.on_report(move |report| sink.lock().unwrap().push(report.clone()))
    }

    pub fn take(&self) -> Vec<Report> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

/// Waits for something that another thread, ours or the driver's, is about to do.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    for _ in 0..4000 {
        if holds() {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    panic!("it did not happen within 20 seconds");
}

impl Rig for mock::Device {
    fn device(&self) -> &dyn DeviceMemory {
        self
    }

    fn builder(&self) -> RuntimeBuilder {
        Runtime::builder(self.clone())
    }

    fn hold(&self, stream: &Stream) -> Box<dyn Any + Send> {
        Box::new(queue(stream).hold())
    }

    fn capture(&self, stream: &Stream, work: &mut dyn FnMut()) -> Box<dyn Fn()> {
        queue(stream).begin_capture().unwrap();
        work();
        let graph = queue(stream).end_capture().unwrap();
        Box::new(move || graph.launch().unwrap())
    }

    fn fill(&self, stream: &Stream, addr: u64, size: u64, byte: u8) {
        queue(stream).launch("raw fill", move |memory| memory.fill(addr, size, [byte; 4])).unwrap();
    }

    fn poke(&self, stream: &Stream, addr: u64, byte: u8) {
        queue(stream).launch("poke", move |memory| memory.write(addr, &[byte])).unwrap();
    }

    fn double(&self, stream: &Stream, to: u64, from: u64, len: u32) {
        let kernel = move |memory: &mut mock::Memory<'_>| {
            let values = memory.read::<f32>(from, len as usize);
            memory.write(to, &values.iter().map(|value| value + value).collect::<Vec<_>>());
        };
        queue(stream).launch("double", kernel).unwrap();
    }
}

pub struct Cuda {
    pub device: cuda::Device,
    module: Arc<cudarc::driver::CudaModule>,
}

impl Cuda {
    pub fn new() -> Self {
        let device = cuda::Device::new(0).unwrap();
        let module =
            device.context().load_module(Ptx::from_src(include_str!("kernels.ptx"))).unwrap();
        Self { device, module }
    }

    pub fn kernel(&self, name: &str) -> CudaFunction {
        self.module.load_function(name).unwrap()
    }

    fn launch(&self, stream: &Stream, name: &str, threads: u32, [a, b]: [u64; 2]) {
        let (stream, kernel) = (cuda_stream(stream), self.kernel(name));
        // SAFETY: the kernel takes two 64-bit values. Tests aim it at their own runtime's memory.
        unsafe { stream.launch_builder(&kernel).arg(&a).arg(&b).launch(one_block(threads)) }
            .unwrap();
    }
}

pub fn one_block(threads: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 }
}

pub fn cuda_stream(stream: &Stream) -> Arc<cudarc::driver::CudaStream> {
    cuda::Stream::try_from(stream.clone()).unwrap().cuda().clone()
}

/// A flag in pinned memory that a kernel spins on. It is leaked, as the kernel may outlive the test.
struct Gate(&'static AtomicU32);

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.store(1, Ordering::SeqCst);
    }
}

impl Rig for Cuda {
    fn device(&self) -> &dyn DeviceMemory {
        &self.device
    }

    fn builder(&self) -> RuntimeBuilder {
        Runtime::builder(self.device.clone())
    }

    fn hold(&self, stream: &Stream) -> Box<dyn Any + Send> {
        self.device.context().bind_to_thread().unwrap();
        // SAFETY: the memory is never freed.
        unsafe {
            let flag = cudarc::driver::result::malloc_host(4, sys::CU_MEMHOSTALLOC_DEVICEMAP)
                .unwrap()
                .cast::<u32>();
            flag.write(0);
            self.launch(stream, "stall", 1, [flag as u64, 0]);
            Box::new(Gate(AtomicU32::from_ptr(flag)))
        }
    }

    fn capture(&self, stream: &Stream, work: &mut dyn FnMut()) -> Box<dyn Fn()> {
        let stream = cuda_stream(stream);
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        work();
        let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap();
        Box::new(move || graph.launch().unwrap())
    }

    fn fill(&self, stream: &Stream, addr: u64, size: u64, byte: u8) {
        let stream = cuda_stream(stream);
        stream.context().bind_to_thread().unwrap();
        // SAFETY: tests fill only blocks that they have allocated on this stream.
        unsafe { sys::cuMemsetD8Async(addr, byte, size as usize, stream.cu_stream()) }
            .result()
            .unwrap();
    }

    fn poke(&self, stream: &Stream, addr: u64, byte: u8) {
        self.launch(stream, "poke", 1, [addr, byte.into()]);
    }

    fn double(&self, stream: &Stream, to: u64, from: u64, len: u32) {
        self.launch(stream, "twice", len, [to, from]);
    }
}
