//! Errors as a status and the thread's message. No panic leaves a call.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tightfit::{DeviceError, DeviceErrorKind, Error, Result};

use crate::gpu::is_forked;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub enum Status {
    Ok,
    OutOfMemory,
    DeviceLost,
    Failed,
    InvalidArgument,
    Unavailable,
    Capturing,
    Asleep,
}

/// Room for a result, which the caller need not initialize.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());

pub fn refuse<T>(why: impl Into<String>) -> Result<T> {
    Err(Error::BadSetting(why.into().into()))
}

/// Fails for a null.
#[inline(always)]
pub fn given<T>(name: &str, argument: Option<T>) -> Result<T> {
    argument.map_or_else(|| refuse(format!("`{name}` is null")), Ok)
}

/// A forked child touches no lock: the thread that held it is not there.
#[inline(always)]
pub fn report(call: impl FnOnce() -> Result<()>) -> Status {
    if is_forked() {
        let why = "CUDA cannot be used in a forked child; spawn a process instead";
        return explain(Some(DeviceError::new(DeviceErrorKind::Lost, why).into()));
    }
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => Status::Ok,
        outcome => explain(outcome.ok().and_then(Result::err)),
    }
}

/// The same for a call that gives something up, which a forked child leaves alone.
#[inline(always)]
pub fn give_up<T>(what: T, call: impl FnOnce(T) -> Result<()>) -> Status {
    if is_forked() {
        std::mem::forget(what);
        return Status::Ok;
    }
    report(|| call(what))
}

/// Writes what `make` gives to `out`, which is checked first so that nothing is made in vain.
#[inline(always)]
pub fn answer<T>(name: &str, out: Out<'_, T>, make: impl FnOnce() -> Result<T>) -> Status {
    report(|| {
        given(name, out)?.write(make()?);
        Ok(())
    })
}

/// No error stands for a panic.
#[cold]
fn explain(error: Option<Error>) -> Status {
    let text = error.as_ref().map_or("a panic; see the standard error".into(), Error::to_string);
    // A thread that is ending has no message any more.
    let _ = MESSAGE
        .try_with(|old| old.replace(CString::new(text.replace('\0', "")).unwrap_or_default()));
    match error {
        Some(Error::OutOfMemory(_) | Error::OutOfHostMemory(_)) => Status::OutOfMemory,
        Some(Error::Asleep { .. }) => Status::Asleep,
        Some(Error::Capturing) => Status::Capturing,
        Some(Error::Device(error)) => match error.kind() {
            DeviceErrorKind::OutOfMemory => Status::OutOfMemory,
            DeviceErrorKind::Lost => Status::DeviceLost,
            DeviceErrorKind::Unavailable => Status::Unavailable,
            _ => Status::Failed,
        },
        Some(
            Error::BadSetting(_)
            | Error::BadAlignment(_)
            | Error::UnknownAddress(_)
            | Error::PastMaximum { .. }
            | Error::WrongRuntime,
        ) => Status::InvalidArgument,
        _ => Status::Failed,
    }
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_last_error() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
