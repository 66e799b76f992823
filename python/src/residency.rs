//! Tags, sleep and rebalancing, over all the GPUs that are open. Their contracts are the Python user's.

use pyo3::prelude::*;
use tightfit::Result;
use tightfit_capi::gpu::Gpu;
use tightfit_capi::tags::set_current;

use crate::error::Raise;

fn gpus_with(tag: Option<&str>) -> impl Iterator<Item = &'static Gpu> {
    Gpu::all_open().filter(move |gpu| tag.is_none_or(|name| gpu.find_tag(name).is_some()))
}

/// One GPU's kernels may use another's memory.
fn finish_all_work() -> Result<()> {
    Gpu::all_open().try_for_each(|gpu| gpu.framework.synchronize())
}

/// Returns the thread's tag until now.
#[pyfunction]
pub(crate) fn set_tag(name: Option<&str>) -> PyResult<Option<String>> {
    Ok(set_current(name).raise()?.map(String::from))
}

#[pyfunction]
pub(crate) fn tags() -> Vec<String> {
    Gpu::all_open().flat_map(|gpu| gpu.runtime.tags()).map(|tag| tag.name().into()).collect()
}

#[pyfunction]
pub(crate) fn set_cold(py: Python<'_>, device: i32, tag: &str, is_cold: bool) -> PyResult<()> {
    py.detach(|| Gpu::open(device)?.runtime.tag(tag).map(|tag| tag.set_cold(is_cold))).raise()
}

#[pyfunction]
pub(crate) fn sleep(py: Python<'_>, tag: Option<&str>, keep: bool) -> PyResult<()> {
    let sleep = || {
        finish_all_work()?;
        for (done, gpu) in gpus_with(tag).enumerate() {
            let undo = |_: &_| gpus_with(tag).take(done).for_each(|gpu| _ = gpu.wake(tag));
            // SAFETY: the user's promise.
            unsafe { gpu.sleep(tag, keep) }.inspect_err(undo)?;
        }
        Ok(())
    };
    Result::raise(py.detach(sleep))
}

#[pyfunction]
pub(crate) fn wake(py: Python<'_>, tag: Option<&str>) -> PyResult<()> {
    py.detach(|| gpus_with(tag).try_for_each(|gpu| gpu.wake(tag))).raise()
}

#[pyfunction]
pub(crate) fn rebalance(py: Python<'_>) -> PyResult<u64> {
    // SAFETY: the user's promise.
    let rebalance = |gpu: &Gpu| unsafe { gpu.runtime.rebalance() };
    py.detach(|| finish_all_work().and_then(|()| Gpu::all_open().map(rebalance).sum())).raise()
}
