//! The return addresses on the calling thread's stack.
//!
//! The C library's unwinder decodes each frame's table anew, which takes longer than a PyTorch
//! operator does. This one remembers the rule for each address, and reads nothing outside the stack.

use std::arch::asm;
use std::mem::MaybeUninit;
use std::ops::Range;

#[cfg(target_arch = "aarch64")]
use framehop::aarch64::PtrAuthMask;
use framehop::{
    CacheNative, ExplicitModuleSectionInfo, FrameAddress, MayAllocateDuringUnwind, Module,
    UnwindRegsNative, Unwinder as _, UnwinderNative,
};

use super::loaded::Loaded;

const MAX_FRAMES: usize = 128;
/// A cache holds 509 rules and a training step needs thousands, so addresses are spread over many.
const CACHES: usize = 64;

pub struct Unwinder {
    tables: UnwinderNative<&'static [u8], MayAllocateDuringUnwind>,
    caches: Vec<CacheNative<MayAllocateDuringUnwind>>,
}

impl Default for Unwinder {
    fn default() -> Self {
        let caches = (0..CACHES).map(|_| Default::default()).collect();
        Self { tables: Default::default(), caches }
    }
}

fn own_stack() -> Range<u64> {
    let (mut attributes, mut start, mut size) = (MaybeUninit::uninit(), std::ptr::null_mut(), 0);
    // SAFETY: the attributes are used only once the first call has filled them in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut size);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    start as u64..start as u64 + size as u64
}

/// The program counter of the function that this is inlined into, and its other registers.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn registers(_: &Range<u64>) -> (u64, UnwindRegsNative) {
    let (pc, sp, fp): (u64, u64, u64);
    // SAFETY: it only copies registers.
    unsafe {
        asm!("lea {}, [rip]", "mov {}, rsp", "mov {}, rbp", out(reg) pc, out(reg) sp, out(reg) fp);
    }
    (pc, UnwindRegsNative::new(pc, sp, fp))
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn registers(stack: &Range<u64>) -> (u64, UnwindRegsNative) {
    let (pc, sp, fp, lr): (u64, u64, u64, u64);
    // SAFETY: it only copies registers.
    unsafe {
        asm!(
            "mov x9, x30", "adr x10, .", "mov x11, sp", "mov x12, x29",
            out("x9") lr, out("x10") pc, out("x11") sp, out("x12") fp,
        );
    }
    let mask = PtrAuthMask::from_max_known_address(stack.end.max(pc));
    (pc, UnwindRegsNative::new_with_ptr_auth_mask(mask, lr, sp, fp))
}

impl Unwinder {
    /// To be called whenever the list has changed, before the next walk.
    pub fn learn(&mut self, all: &[Loaded]) {
        self.tables = Default::default();
        for Loaded { addresses, bias, tables, .. } in all {
            let Some([index, frames]) = tables else { continue };
            let in_file =
                |at: &Range<u64>| at.start.wrapping_sub(*bias)..at.end.wrapping_sub(*bias);
            // SAFETY: a library's tables are read only for a frame of the calling thread that lies
            // in it, so it is loaded then.
            let bytes = |at: &Range<u64>| unsafe {
                std::slice::from_raw_parts(at.start as *const u8, (at.end - at.start) as usize)
            };
            let sections = ExplicitModuleSectionInfo {
                eh_frame_hdr_svma: Some(in_file(index)),
                eh_frame_hdr: Some(bytes(index)),
                eh_frame_svma: Some(in_file(frames)),
                eh_frame: Some(bytes(frames)),
                ..Default::default()
            };
            self.tables.add_module(Module::new(String::new(), addresses.clone(), *bias, sections));
        }
    }

    /// Adds them from the inside out, up to the first that lies in `end`. It finds none on a stack
    /// that the program has made for itself, whose bounds are unknown.
    #[inline(never)]
    pub fn walk(&mut self, end: &Range<u64>, addresses: &mut Vec<u64>) {
        thread_local!(static STACK: Range<u64> = own_stack());
        let stack = STACK.with(Range::clone);
        let (pc, mut registers) = registers(&stack);
        if !stack.contains(&registers.sp()) {
            return;
        }
        let live = registers.sp()..stack.end - 7;
        let mut read = |at: u64| match live.contains(&at) && at.is_multiple_of(8) {
            // SAFETY: it is an aligned word in the part of this thread's stack that is in use.
            true => Ok(unsafe { (at as *const u64).read_volatile() }),
            false => Err(()),
        };
        let mut frame = FrameAddress::from_instruction_pointer(pc);
        for _ in 0..MAX_FRAMES {
            let cache = &mut self.caches[frame.address() as usize / 4 % CACHES];
            let caller = self.tables.unwind_frame(frame, &mut registers, cache, &mut read);
            let caller = caller.ok().flatten().filter(|address| !end.contains(address));
            let Some(caller) = caller.and_then(FrameAddress::from_return_address) else { return };
            addresses.push(caller.address_for_lookup());
            frame = caller;
        }
    }
}
