//! `tightfit._native`: the process's runtimes, for Python and for the PyTorch adapter. It is also
//! libtightfit, whose functions it exports. It holds no policy.
//!
//! | Module | Job |
//! |---|---|
//! | `site`, `error` | The Python line; exceptions |
//! | `abi` | What the adapter needs beyond the C API, which `csrc/framework.h` declares |
//! | `residency` | Tags, sleep and rebalancing |
//! | `memory`, `dlpack` | Memory that a Python object owns, and lending it to other libraries |
//! | `feed`, `relay`, `host` | The queue behind `prefetch`, its two threads' turns, and its input |

mod abi;
mod dlpack;
mod error;
mod feed;
mod host;
mod memory;
mod relay;
mod residency;
mod site;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::collections::BTreeMap;

    use pyo3::prelude::*;
    use tightfit::backend::{DeviceMemory, Streams};
    use tightfit::{Registry, mock};
    use tightfit_capi::gpu::{CUSTOMIZE, Gpu};
    use tightfit_capi::status::refuse;

    use crate::error::Raise;
    #[pymodule_export]
    use crate::feed::Feed;
    #[pymodule_export]
    use crate::memory::{Memory, PinnedMemory};
    #[pymodule_export]
    use crate::residency::{rebalance, set_cold, set_tag, sleep, tags, wake};
    #[pymodule_export]
    use crate::site::skip_frames_in;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// What PyTorch's and CuPy's own allocators give, and their kernels may count on.
    const ALIGNMENT: u64 = 512;
    const NOT_MOCK: &str = "the backend is not the mock";

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        CUSTOMIZE
            .get_or_init(|| |builder| builder.alignment(ALIGNMENT).site_hook(crate::site::current));
        Ok(())
    }

    /// Runs the `tightfit` command, and returns its exit status.
    #[pyfunction]
    fn command(arguments: Vec<std::ffi::OsString>) -> u8 {
        tightfit_cli::main(arguments)
    }

    /// Whether `TIGHTFIT` selects the mock. Fails if it cannot be read. Does not start CUDA.
    #[pyfunction]
    fn uses_mock() -> PyResult<bool> {
        Ok(Registry::builder().backend().raise()? == Some("mock"))
    }

    #[pyfunction]
    fn stats(
        py: Python<'_>,
        device: i32,
        tag: Option<&str>,
    ) -> PyResult<BTreeMap<&'static str, u64>> {
        let of = |gpu: &Gpu| match tag {
            Some(name) => gpu.find_tag(name).map(|tag| tag.stats()).unwrap_or_default(),
            None => gpu.runtime.stats(),
        };
        let stats = py.detach(|| Gpu::open(device).map(of)).raise()?;
        Ok(BTreeMap::from([
            ("allocations", stats.allocations),
            ("live_allocations", stats.live_allocations),
            ("requested", stats.requested),
            ("in_use", stats.in_use),
            ("pending", stats.pending),
            ("reserved", stats.reserved),
            ("peak_requested", stats.peak_requested),
            ("peak_in_use", stats.peak_in_use),
            ("peak_reserved", stats.peak_reserved),
            ("host", stats.host),
            ("peak_host", stats.peak_host),
            ("host_in_use", stats.host_in_use),
            ("asleep", stats.asleep),
        ]))
    }

    #[pyfunction]
    fn trim(py: Python<'_>) -> PyResult<u64> {
        py.detach(|| Gpu::all_open().map(|gpu| gpu.runtime.trim()).sum::<tightfit::Result<u64>>())
            .raise()
    }

    #[pyfunction]
    fn check(py: Python<'_>) -> PyResult<()> {
        py.detach(|| Gpu::all_open().try_for_each(|gpu| gpu.runtime.check_all())).raise()
    }

    /// Lets kernels on `peer` reach the device's pool.
    #[pyfunction]
    fn allow_peer(py: Python<'_>, device: i32, peer: i32) -> PyResult<()> {
        py.detach(|| Gpu::open(device)?.allow_peer(Gpu::open(peer)?)).raise()
    }

    /// For tests: fails if the mock has seen a race or another misuse.
    #[pyfunction]
    fn finish_on_mock() -> PyResult<()> {
        let finish = |gpu: &Gpu| match gpu.runtime.backend::<mock::Device>() {
            Some(device) => device.check().or_else(|violation| refuse(violation.to_string())),
            None => refuse(NOT_MOCK),
        };
        Gpu::all_open().try_for_each(finish).raise()
    }

    /// For tests. This and the next stand for a library's kernels, which the runtime does not see.
    #[pyfunction]
    fn expect_on_mock(device: i32, stream: usize, address: u64, expected: &[u8]) -> PyResult<()> {
        let expected = expected.to_vec();
        launch(device, stream, "expect", move |memory| {
            assert!(memory.read::<u8>(address, expected.len()) == expected, "the bytes differ");
        })
    }

    #[pyfunction]
    fn fill_on_mock(device: i32, stream: usize, address: u64, size: u64, byte: u8) -> PyResult<()> {
        launch(device, stream, "fill", move |memory| memory.fill(address, size, [byte; 4]))
    }

    /// For tests: the bytes once all work is done.
    #[pyfunction]
    fn read_on_mock(device: i32, address: u64, size: usize) -> PyResult<Vec<u8>> {
        let read = || {
            let Some(mock) = Gpu::open(device)?.runtime.backend::<mock::Device>() else {
                return refuse(NOT_MOCK);
            };
            let mut bytes = vec![0; size];
            mock.synchronize()?;
            // SAFETY: the mock reports a read of memory that is not there, or is being written.
            Ok(unsafe { mock.read(address, &mut bytes) }.map(|()| bytes)?)
        };
        read().raise()
    }

    fn launch(
        device: i32,
        stream: usize,
        name: &str,
        kernel: impl Fn(&mut mock::Memory<'_>) + Send + Sync + 'static,
    ) -> PyResult<()> {
        let launch = || Ok(Gpu::open(device)?.mock_stream(stream)?.launch(name, kernel)?);
        tightfit::Result::raise(launch())
    }
}
