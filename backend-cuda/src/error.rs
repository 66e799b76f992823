//! The driver's error codes as tightfit's errors.
//!
//! Codes are handled as numbers. A driver may return one that cudarc's enum does not name, and
//! formatting that would read past the table of names.

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::{self, CUresult};
use tightfit_core::{DeviceError, DeviceErrorKind};

const STUB_LIBRARY: u32 = CUresult::CUDA_ERROR_STUB_LIBRARY as u32;

/// After each of these, the driver's manual says, the context can never be used again.
const FATAL: [u32; 16] = [
    CUresult::CUDA_ERROR_DEINITIALIZED as u32,
    CUresult::CUDA_ERROR_ECC_UNCORRECTABLE as u32,
    CUresult::CUDA_ERROR_NVLINK_UNCORRECTABLE as u32,
    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS as u32,
    CUresult::CUDA_ERROR_LAUNCH_TIMEOUT as u32,
    CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED as u32,
    CUresult::CUDA_ERROR_ASSERT as u32,
    CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR as u32,
    CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION as u32,
    CUresult::CUDA_ERROR_MISALIGNED_ADDRESS as u32,
    CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE as u32,
    CUresult::CUDA_ERROR_INVALID_PC as u32,
    CUresult::CUDA_ERROR_LAUNCH_FAILED as u32,
    // CONTAINED, TENSOR_MEMORY_LEAK and MPS_CLIENT_TERMINATED, which older toolkits do not name.
    226,
    721,
    810,
];

fn kind_of(call: &str, code: u32) -> DeviceErrorKind {
    // This one is fatal when it tells of queued work, and otherwise fails only its call.
    let is_external = code == CUresult::CUDA_ERROR_EXTERNAL_DEVICE as u32;
    let tells_of_work = || call.contains("Synchronize") || call.contains("Query");
    if FATAL.contains(&code) || is_external && tells_of_work() {
        DeviceErrorKind::Lost
    } else if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32 {
        DeviceErrorKind::OutOfMemory
    } else {
        DeviceErrorKind::Failed
    }
}

/// The code with the driver's name for it.
pub(crate) fn describe(result: CUresult) -> String {
    let (code, mut name) = (result as u32, ptr::null());
    if code == STUB_LIBRARY {
        return format!("the library is a toolkit's stub and no driver ({code})");
    }
    // SAFETY: the pointer is to a local, which is left null or set to a static string.
    let name = unsafe {
        sys::cuGetErrorName(result, &mut name);
        if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
    };
    format!("{} ({code})", name.to_string_lossy())
}

#[cold]
pub(crate) fn translate(call: &str, result: CUresult) -> DeviceError {
    DeviceError::new(kind_of(call, result as u32), format!("{call} returned {}", describe(result)))
}

#[cfg(test)]
mod tests {
    use tightfit_core::DeviceErrorKind::{Failed, Lost, OutOfMemory};

    #[test]
    fn only_a_fault_of_queued_work_loses_the_device() {
        let codes = [2, 700, 810, 911, 12345];
        let kinds = |call| codes.map(|code| super::kind_of(call, code));
        assert_eq!(kinds("cuMemAlloc_v2"), [OutOfMemory, Lost, Lost, Failed, Failed]);
        assert_eq!(kinds("cuEventQuery"), [OutOfMemory, Lost, Lost, Lost, Failed]);
    }
}
