//! The return addresses on the calling thread's stack.
//!
//! The C library's unwinder decodes each frame's table anew, which takes longer than a PyTorch
//! operator does. This one remembers the rule for each address and the outcome of each walk, and reads
//! nothing outside the stack.

use std::arch::asm;
use std::mem::MaybeUninit;
use std::ops::Range;

#[cfg(target_arch = "aarch64")]
use framehop::aarch64::PtrAuthMask;
use framehop::{
    CacheNative, ExplicitModuleSectionInfo, FrameAddress, MayAllocateDuringUnwind, Module,
    UnwindRegsNative, Unwinder as _, UnwinderNative,
};
use hashbrown::HashMap;

use super::loaded::Loaded;

const MAX_FRAMES: usize = 128;
/// A cache holds 509 rules and a training step needs thousands, so addresses are spread over many.
const CACHES: usize = 64;
/// How many walks are remembered from one start, and from how many starts.
const MAX_WALKS: usize = 32;
const MAX_STARTS: usize = 1024;

/// A walk that starts with the same registers, and finds the same in these words, has the same outcome.
/// Comparing them is faster than walking, as no read has to wait for another.
#[derive(Default)]
struct Walk {
    /// Each with its place on the stack: the return addresses, and all that may be frame pointers.
    words: Vec<(u64, u64)>,
    addresses: Vec<u64>,
}

pub struct Unwinder {
    tables: UnwinderNative<&'static [u8], MayAllocateDuringUnwind>,
    caches: Vec<CacheNative<MayAllocateDuringUnwind>>,
    /// By the stack pointer, and by where they were to end.
    walks: HashMap<(u64, u64), Vec<Walk>>,
}

impl Default for Unwinder {
    fn default() -> Self {
        let caches = (0..CACHES).map(|_| Default::default()).collect();
        Self { tables: Default::default(), caches, walks: HashMap::new() }
    }
}

fn own_stack() -> Range<u64> {
    /// An unlimited stack is said to reach down to the heap, which may then grow into that range.
    const MAX_STACK: u64 = 1 << 30;
    let (mut attributes, mut start, mut size) = (MaybeUninit::uninit(), std::ptr::null_mut(), 0);
    // SAFETY: the attributes are used only once the first call has filled them in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut size);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    let end = start as u64 + size as u64;
    end - MAX_STACK.min(size as u64)..end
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
        (self.tables, self.walks) = Default::default();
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
        let read = |at: u64| match live.contains(&at) && at.is_multiple_of(8) {
            // SAFETY: it is an aligned word in the part of this thread's stack that is in use.
            true => Ok(unsafe { (at as *const u64).read_volatile() }),
            false => Err(()),
        };
        if self.walks.len() > MAX_STARTS {
            self.walks.clear();
        }
        let walks = self.walks.entry((live.start, end.start)).or_default();
        let is_same = |walk: &&Walk| walk.words.iter().all(|&(at, word)| read(at) == Ok(word));
        if let Some(known) = walks.iter().find(is_same) {
            return addresses.extend_from_slice(&known.addresses);
        }

        let (mut walk, mut frame) = (Walk::default(), FrameAddress::from_instruction_pointer(pc));
        let mut words = Vec::new();
        for _ in 0..MAX_FRAMES {
            let cache = &mut self.caches[frame.address() as usize / 4 % CACHES];
            let mut note = |at| read(at).inspect(|&word| words.push((at, word)));
            let caller = self.tables.unwind_frame(frame, &mut registers, cache, &mut note);
            let caller = caller.ok().flatten();
            // The rest are saved registers, which differ from call to call. The upper bits of a return
            // address may be a signature.
            let matters =
                |word: u64| stack.contains(&word) || caller.is_none_or(|to| (to ^ word) << 16 == 0);
            walk.words.extend(words.drain(..).filter(|&(_, word)| matters(word)));
            let caller = caller.filter(|address| !end.contains(address));
            let Some(caller) = caller.and_then(FrameAddress::from_return_address) else { break };
            walk.addresses.push(caller.address_for_lookup());
            frame = caller;
        }
        addresses.extend_from_slice(&walk.addresses);
        walks.truncate(MAX_WALKS - 1);
        walks.insert(0, walk);
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::{Loaded, Unwinder};

    /// Each `ID` is a function of its own, and all have frames of one size.
    #[inline(never)]
    fn through<const ID: u64>(unwinder: &mut Unwinder) -> Vec<u64> {
        let mut addresses = Vec::new();
        unwinder.walk(&(0..0), &mut addresses);
        black_box(ID);
        addresses
    }

    #[test]
    fn stacks_of_one_depth_are_told_apart_when_they_come_again() {
        let mut unwinder = Unwinder::default();
        unwinder.learn(&Loaded::all());
        let callers = black_box([through::<1>, through::<2>].repeat(2));
        let walks = Vec::from_iter(callers.iter().map(|caller| caller(&mut unwinder)));
        assert!(walks[0].len() > 2 && walks[0][0] != walks[1][0]);
        assert_eq!(walks[..2], walks[2..]);
        assert_eq!(Vec::from_iter(unwinder.walks.values().map(Vec::len)), [2]);
    }
}
