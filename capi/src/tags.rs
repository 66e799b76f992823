//! The thread's tag, and the calls that change where a pool's live pages are.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tightfit::{Contents, Result, Runtime, Stream, Tag};

use crate::gpu::Gpu;
use crate::status::{Out, Status, given, refuse, report};

/// Whether any thread has ever had a tag. It saves every other program the look.
static IS_USED: AtomicBool = AtomicBool::new(false);

thread_local!(static CURRENT: RefCell<Option<Box<str>>> = const { RefCell::new(None) });

/// Returns the name that the thread had before.
pub fn set_current(name: Option<&str>) -> Result<Option<Box<str>>> {
    name.into_iter().try_for_each(Tag::check_name)?;
    IS_USED.fetch_or(name.is_some(), Relaxed);
    let replaced = CURRENT.try_with(|current| current.replace(name.map(Box::from)));
    replaced.or_else(|_| refuse("the thread is ending"))
}

/// The thread's tag in a runtime, if it has one.
#[inline(always)]
pub fn current(runtime: impl FnOnce() -> Runtime) -> Result<Option<Tag>> {
    if IS_USED.load(Relaxed) { look_up(runtime) } else { Ok(None) }
}

#[cold]
fn look_up(runtime: impl FnOnce() -> Runtime) -> Result<Option<Tag>> {
    let open = |current: &RefCell<_>| Option::as_deref(&current.borrow()).map(|n| runtime().tag(n));
    CURRENT.try_with(open).ok().flatten().transpose()
}

/// Runs `allocate` on the stream, with the thread's tag.
#[inline(always)]
pub fn on<T>(stream: &Stream, allocate: impl FnOnce(&Stream) -> Result<T>) -> Result<T> {
    match current(|| stream.runtime())? {
        None => allocate(stream),
        Some(tag) => allocate(&stream.tagged(&tag)?),
    }
}

impl Gpu {
    pub fn find_tag(&self, name: &str) -> Option<Tag> {
        self.runtime.tags().into_iter().find(|tag| tag.name() == name)
    }

    /// Fails for a name that is new, as that is most likely misspelt.
    pub fn known_tag(&self, name: &str) -> Result<Tag> {
        let unknown = || format!("nothing on GPU {} has had the tag {name:?}", self.ordinal);
        self.find_tag(name).map_or_else(|| refuse(unknown()), Ok)
    }

    /// # Safety
    ///
    /// As for [`Tag::sleep`].
    pub unsafe fn sleep(&self, tag: Option<&str>, keep: bool) -> Result<()> {
        let contents = if keep { Contents::Keep } else { Contents::Discard };
        // SAFETY: the caller's contract.
        unsafe {
            match tag {
                Some(name) => self.known_tag(name)?.sleep(contents),
                None => self.runtime.sleep(contents),
            }
        }
    }

    pub fn wake(&self, tag: Option<&str>) -> Result<()> {
        tag.map_or_else(|| self.runtime.wake(), |name| self.known_tag(name)?.wake())
    }
}

/// A C string, or null. The header's contract makes it one.
#[repr(transparent)]
pub(crate) struct Name(Option<NonNull<c_char>>);

impl Name {
    pub fn get(&self) -> Result<Option<&str>> {
        // SAFETY: only a caller from C makes one, and it is valid during that call.
        let text = self.0.map(|text| unsafe { CStr::from_ptr(text.as_ptr()) }.to_str());
        text.transpose().or_else(|_| refuse("the tag is not UTF-8"))
    }
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_set_tag(tag: Name) -> Status {
    report(|| set_current(tag.get()?).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_set_cold(device: c_int, tag: Name, is_cold: c_int) -> Status {
    report(|| {
        Gpu::open(device)?.runtime.tag(given("tag", tag.get()?)?)?.set_cold(is_cold != 0);
        Ok(())
    })
}

/// # Safety
///
/// As for [`Tag::sleep`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tightfit_sleep(device: c_int, tag: Name, keep: c_int) -> Status {
    // SAFETY: the caller's contract.
    report(|| unsafe { Gpu::open(device)?.sleep(tag.get()?, keep != 0) })
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_wake(device: c_int, tag: Name) -> Status {
    report(|| Gpu::open(device)?.wake(tag.get()?))
}

/// # Safety
///
/// As for [`Runtime::rebalance`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tightfit_rebalance(device: c_int, moved: Out<'_, u64>) -> Status {
    report(|| {
        // SAFETY: the caller's contract.
        let bytes = unsafe { Gpu::open(device)?.runtime.rebalance() }?;
        moved.into_iter().for_each(|moved| _ = moved.write(bytes));
        Ok(())
    })
}
