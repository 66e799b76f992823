//! Buffers in cudarc's launches, copies and cuBLAS, on the program's own context and streams.

use cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t::CUBLAS_OP_N};
use cudarc::driver::{CudaContext, PushKernelArg, result, sys};
use tightfit::{Error, Runtime, cuda, mock};

use crate::rig::{Cuda, Rig, one_block};

fn twice(gpu: &Cuda, stream: &cuda::Stream, to: &mut cuda::Buffer<f32>, from: &cuda::Buffer<f32>) {
    let config = one_block(to.len() as u32);
    let kernel = gpu.kernel("twice");
    let mut launch = stream.cuda().launch_builder(&kernel);
    launch.arg(to.on_mut(stream).unwrap()).arg(from.on(stream).unwrap());
    // SAFETY: the kernel takes two arrays, each with an element for every thread.
    unsafe { launch.launch(config) }.unwrap();
}

fn own_streams<const N: usize>(gpu: &Cuda) -> [cuda::Stream; N] {
    let runtime = gpu.builder().build().unwrap();
    [(); N].map(|()| {
        cuda::Stream::adopt(&runtime, &gpu.device.context().new_stream().unwrap()).unwrap()
    })
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn launches_on_two_streams_are_ordered_by_their_buffers() {
    let gpu = Cuda::new();
    let [a, b] = own_streams(&gpu);
    let x = a.upload(&[1.0, 2.0]).unwrap();
    let [mut y, mut z] = [(); 2].map(|()| b.upload(&[0.0; 2]).unwrap());
    twice(&gpu, &b, &mut z, &y);
    b.synchronize().unwrap();
    let hold = gpu.hold(&a);
    twice(&gpu, &a, &mut y, &x);
    twice(&gpu, &b, &mut z, &y);
    std::thread::sleep(std::time::Duration::from_millis(20));
    drop(hold);
    assert_eq!(b.download(&z).unwrap(), [4.0, 8.0]);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cublas_takes_buffers_as_they_are() {
    let gpu = Cuda::new();
    let [own, other] = own_streams(&gpu);
    let stranger = gpu.device.context().new_stream().unwrap();
    for blas_stream in [own.cuda(), other.cuda(), &stranger] {
        let [a, b] = [[1.0f32, 2.0, 3.0, 4.0], [0.0, 1.0, 1.0, 0.0]]
            .map(|values| own.upload(&values).unwrap());
        let mut c = own.zeros::<f32>(4).unwrap();
        let (transa, transb) = (CUBLAS_OP_N, CUBLAS_OP_N);
        let config = GemmConfig {
            transa,
            transb,
            m: 2,
            n: 2,
            k: 2,
            alpha: 1.0,
            lda: 2,
            ldb: 2,
            beta: 0.0,
            ldc: 2,
        };
        // SAFETY: all three matrices are 2 by 2.
        unsafe { CudaBlas::new(blas_stream.clone()).unwrap().gemm(config, &a, &b, &mut c) }
            .unwrap();
        assert_eq!(own.download(&c).unwrap(), [3.0, 4.0, 1.0, 2.0]);
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_graph_on_a_stream_that_was_never_adopted_keeps_its_buffer() {
    let gpu = Cuda::new();
    let ([own], stranger) = (own_streams(&gpu), gpu.device.context().new_stream().unwrap());
    let mut target = own.upload(&[1u8; 256]).unwrap();
    stranger.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    stranger.memset_zeros(&mut target).unwrap();
    let graph = stranger.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap();
    drop(target);
    let sentinel = own.upload(&[2u8; 256]).unwrap();
    graph.launch().and_then(|()| stranger.synchronize()).unwrap();
    assert_eq!(
        (own.download(&sentinel).unwrap(), own.runtime().stats().pending),
        (vec![2; 256], 256)
    );
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn per_thread_streams_are_told_apart_and_ordered() {
    let gpu = Cuda::new();
    let runtime = gpu.builder().build().unwrap();
    let adopt =
        || cuda::Stream::adopt(&runtime, &gpu.device.context().per_thread_stream()).unwrap();
    let (here, reader) = (adopt(), cuda::Stream::new(&runtime).unwrap());
    let [x, mut y] = [3.0, 0.0].map(|value| here.upload(&[value]).unwrap());
    twice(&gpu, &here, &mut here.zeros(1).unwrap(), &x);
    let large = vec![1u8; 8 << 20];
    assert!(here.download(&here.upload(&large).unwrap()).unwrap() == large);
    let hold = gpu.hold(&here);
    twice(&gpu, &here, &mut y, &x);
    std::thread::scope(|scope| {
        let read = scope.spawn(|| {
            assert_ne!(adopt(), here);
            assert!(x.on(&here).is_err());
            reader.download(&y).unwrap()
        });
        std::thread::sleep(std::time::Duration::from_millis(50));
        drop(hold);
        assert_eq!(read.join().unwrap(), [6.0]);
    });
    let legacy = cuda::Stream::adopt(&runtime, &gpu.device.context().default_stream()).unwrap();
    assert_eq!(legacy.cuda().clone_dtoh(&y).unwrap(), [6.0]);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn no_call_changes_the_current_context() {
    let context = CudaContext::new(0).unwrap();
    std::thread::spawn(move || {
        let runtime =
            Runtime::builder(cuda::Device::from_context(&context).unwrap()).build().unwrap();
        let stream = runtime.stream().unwrap();
        assert_eq!(stream.download(&stream.zeros::<u8>(1).unwrap()).unwrap(), [0]);
        drop((context, stream, runtime, cuda::Device::new(0).unwrap()));
        assert_eq!(result::ctx::get_current(), Ok(None));
    })
    .join()
    .unwrap();
    assert_eq!(cuda::Device::new(1000).unwrap_err().kind(), tightfit::DeviceErrorKind::Unavailable);
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs a CUDA GPU"]
fn a_context_that_ends_with_its_runtime_does_not_stay_current() {
    // cudarc declares another version of this for each toolkit.
    type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, sys::CUdevice) -> sys::CUresult;
    result::init().unwrap();
    let (gpu, mut raw) = (result::device::get(0).unwrap(), std::ptr::null_mut());
    // SAFETY: that is the function's type in `cuda.h`, and cudarc alone owns the new context.
    let context = unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        let create: Option<Create> =
            std::mem::transmute(libc::dlsym(driver, c"cuCtxCreate_v2".as_ptr()));
        create.unwrap()(&mut raw, 0, gpu).result().unwrap();
        CudaContext::from_raw_context(0, gpu, raw).unwrap()
    };
    let device = cuda::Device::from_context(&context).unwrap();
    let stream = Runtime::builder(device).build().unwrap().stream().unwrap();
    assert_eq!(stream.download(&stream.upload(&[7u8]).unwrap()), Ok(vec![7]));
    assert_eq!(result::ctx::get_current(), Ok(Some(raw)));
    drop((context, stream));
    assert_eq!(result::ctx::get_current(), Ok(None));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_new_device_and_its_first_stream_leave_a_capture_whole() {
    let gpu = Cuda::new();
    let [stream] = own_streams(&gpu);
    let target = stream.upload(&[1u8]).unwrap();
    stream.synchronize().unwrap();
    let launch = gpu.capture(&stream, &mut || {
        gpu.fill(&stream, target.address(), 1, 7);
        Runtime::builder(cuda::Device::new(0).unwrap()).build().unwrap().stream().unwrap();
    });
    launch();
    assert_eq!(stream.download(&target).unwrap(), [7]);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn pages_are_fit_for_rdma_where_the_gpu_allows_it() {
    let gpu = Cuda::new();
    let ([stream], context) = (own_streams(&gpu), gpu.device.context());
    let (buffer, mut is_fit) = (stream.zeros::<u8>(1).unwrap(), 0u32);
    let allows =
        sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
    let fit = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE;
    // SAFETY: the attribute is a boolean, and the pointer is to a local.
    let asked =
        unsafe { sys::cuPointerGetAttribute((&raw mut is_fit).cast(), fit, buffer.address()) };
    assert_eq!((asked.result(), is_fit != 0), (Ok(()), context.attribute(allows).unwrap() != 0));
}

#[test]
fn the_mock_is_not_taken_for_cuda() {
    let runtime = mock::Device::new().builder().build().unwrap();
    assert_eq!(cuda::Stream::new(&runtime), Err(Error::WrongRuntime));
    let buffer = runtime.stream().unwrap().zeros::<u8>(1).unwrap();
    assert_eq!(cuda::Buffer::try_from(buffer).unwrap_err(), Error::WrongRuntime);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn views_reach_only_their_part() {
    let gpu = Cuda::new();
    let [a, b] = own_streams(&gpu);
    let (x, mut y) = (a.upload(&[1.0f32, 2.0, 3.0, 4.0]).unwrap(), a.zeros::<f32>(5).unwrap());
    let (from, mut to, kernel) =
        (x.view(2..).unwrap(), y.view_mut(1..=2).unwrap(), gpu.kernel("twice"));
    let mut launch = b.cuda().launch_builder(&kernel);
    launch.arg(to.on_mut(&b).unwrap()).arg(from.on(&b).unwrap());
    // SAFETY: both views have an element for every thread.
    unsafe { launch.launch(one_block(2)) }.unwrap();
    drop(launch);
    a.cuda().memcpy_dtod(&x.view(..1).unwrap(), &mut y.view_mut(4..).unwrap()).unwrap();
    assert_eq!(b.download(&y).unwrap(), [0.0, 6.0, 8.0, 0.0, 1.0]);
    assert!(x.view(4..).is_some() && x.view(5..).is_none() && x.view(..=4).is_none());
}
