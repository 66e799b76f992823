//! The `cuda` module.

use tightfit::cuda::cudarc::driver;

use crate::prelude::*;

fn buffer() {
    fn on<T>() {
        let _: for<'s> fn(&'s cuda::Buffer<T>, &Stream) -> Result<cuda::KernelArg<'s>> =
            cuda::Buffer::<T>::on;
        let _: for<'s> fn(&'s mut cuda::Buffer<T>, &Stream) -> Result<cuda::KernelArg<'s>> =
            cuda::Buffer::<T>::on_mut;
        let _: fn(cuda::Buffer<T>) -> Result<()> = cuda::Buffer::<T>::free_checked;
        implements!(for T, cuda::Buffer<T>: driver::DeviceSlice<T>, driver::DevicePtr<T>);
        implements!(for T, cuda::Buffer<T>: driver::DevicePtrMut<T>);
        implements!(for T, cuda::Buffer<T>: TryFrom<Buffer<T>, Error = Error>);
        implements!(for T, cuda::Buffer<T>: Deref<Target = Buffer<T>>, DerefMut);
        implements!(for T, Buffer<T>: From<cuda::Buffer<T>>);
    }
    fn view<T, I: RangeBounds<usize>>() {
        let _: for<'s> fn(&'s cuda::Buffer<T>, I) -> Option<cuda::View<'s, T>> =
            cuda::Buffer::<T>::view;
        let _: for<'s> fn(&'s mut cuda::Buffer<T>, I) -> Option<cuda::ViewMut<'s, T>> =
            cuda::Buffer::<T>::view_mut;
    }
    fn traits<T: Plain + Debug>() {
        implements!(cuda::Buffer<T>: Shared);
        implements!(cuda::Buffer<T>: Debug);
    }
}

fn device() {
    let _: fn(usize) -> DeviceResult<cuda::Device> = cuda::Device::new;
    let _: fn(&Arc<driver::CudaContext>) -> DeviceResult<cuda::Device> = cuda::Device::from_context;
    let _: for<'s> fn(&'s cuda::Device) -> &'s Arc<driver::CudaContext> = cuda::Device::context;
    implements!(cuda::Device: Plain, Clone, Debug, DeviceMemory, VirtualMemory, DriverPools);
    implements!(cuda::Device: PinnedMemory, Streams);
}

fn kernel_arg() {
    implements!(cuda::KernelArg<'_>: Plain, Debug);
    fn push<'a>(args: &mut driver::LaunchArgs<'a>, arg: cuda::KernelArg<'a>) {
        driver::PushKernelArg::arg(args, arg);
    }
}

fn platform() {
    let _: fn() -> cuda::Platform = cuda::Platform::new;
    implements!(cuda::Platform: Plain, Clone, Debug, Default, Platform);
}

fn stream() {
    let _: fn(&Runtime) -> Result<cuda::Stream> = cuda::Stream::new;
    let _: fn(&Runtime, &Arc<driver::CudaStream>) -> Result<cuda::Stream> = cuda::Stream::adopt;
    let _: for<'s> fn(&'s cuda::Stream) -> &'s Arc<driver::CudaStream> = cuda::Stream::cuda;
    implements!(cuda::Stream: Shared, Clone, Debug, PartialEq, Eq, TryFrom<Stream, Error = Error>);
    implements!(cuda::Stream: Deref<Target = Stream>);
    implements!(Stream: From<cuda::Stream>);
    fn uninit<T: Pod>() {
        let _: fn(&cuda::Stream, usize) -> Result<cuda::Buffer<T>> = cuda::Stream::uninit::<T>;
        let _: fn(&cuda::Stream, usize) -> Result<cuda::Buffer<T>> = cuda::Stream::zeros::<T>;
        let _: fn(&cuda::Stream, &[T]) -> Result<cuda::Buffer<T>> = cuda::Stream::upload::<T>;
    }
}

fn view() {
    fn on<'a, T: 'a>() {
        let _: for<'s> fn(&'s cuda::View<'a, T>, &Stream) -> Result<cuda::KernelArg<'s>> =
            cuda::View::<'a, T>::on;
    }
    fn traits<T: Plain + Debug>() {
        implements!(cuda::View<'_, T>: Shared);
        implements!(cuda::View<'_, T>: Debug);
        implements!(for T, cuda::View<'_, T>: driver::DeviceSlice<T>, driver::DevicePtr<T>);
    }
}

fn view_mut() {
    fn on_mut<'a, T: 'a>() {
        let _: for<'s> fn(&'s mut cuda::ViewMut<'a, T>, &Stream) -> Result<cuda::KernelArg<'s>> =
            cuda::ViewMut::<'a, T>::on_mut;
    }
    fn traits<T: Plain + Debug>() {
        implements!(cuda::ViewMut<'_, T>: Shared);
        implements!(cuda::ViewMut<'_, T>: Debug);
        implements!(for T, cuda::ViewMut<'_, T>: driver::DeviceSlice<T>, driver::DevicePtr<T>);
        implements!(for T, cuda::ViewMut<'_, T>: driver::DevicePtrMut<T>);
    }
}
