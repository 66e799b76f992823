//! Zeroed host memory from the system, on a preferred NUMA node where the system has those.

use core::ptr::NonNull;

/// Regions are multiples of this, and aligned to it.
pub(super) const PAGE: u64 = 4096;

#[cfg(all(feature = "std", target_os = "linux"))]
pub(super) fn allocate(size: usize, node: Option<u32>) -> Option<NonNull<u8>> {
    const MPOL_PREFERRED: libc::c_long = 1;
    const NODES: usize = 1024;
    const BITS: usize = libc::c_ulong::BITS as usize;

    let (access, kind) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new anonymous mapping touches no existing memory.
    let start = unsafe { libc::mmap(core::ptr::null_mut(), size, access, kind, -1, 0) };
    if start == libc::MAP_FAILED {
        return None;
    }
    // Both are wishes that a container may refuse. Huge pages pin faster.
    // SAFETY: the advice is about our own mapping, and does not change its contents.
    unsafe { libc::madvise(start, size, libc::MADV_HUGEPAGE) };
    if let Some(node) = node.map(|node| node as usize).filter(|node| *node < NODES) {
        let mut mask: [libc::c_ulong; NODES / BITS] = [0; NODES / BITS];
        mask[node / BITS] = 1 << (node % BITS);
        let (mask, bits) = (mask.as_ptr(), NODES + 1);
        // SAFETY: likewise, and the kernel reads one bit fewer than it is told.
        unsafe { libc::syscall(libc::SYS_mbind, start, size, MPOL_PREFERRED, mask, bits, 0usize) };
    }
    NonNull::new(start.cast())
}

/// # Safety
///
/// It is a whole region from `allocate`, and nothing uses it.
#[cfg(all(feature = "std", target_os = "linux"))]
pub(super) unsafe fn release(start: NonNull<u8>, size: usize) {
    // SAFETY: the caller's contract.
    unsafe { libc::munmap(start.as_ptr().cast(), size) };
}

#[cfg(not(all(feature = "std", target_os = "linux")))]
pub(super) fn allocate(size: usize, _node: Option<u32>) -> Option<NonNull<u8>> {
    let layout = core::alloc::Layout::from_size_align(size.max(1), PAGE as usize).ok()?;
    // SAFETY: the size is not zero.
    NonNull::new(unsafe { alloc::alloc::alloc_zeroed(layout) })
}

/// # Safety
///
/// It is a whole region from `allocate`, and nothing uses it.
#[cfg(not(all(feature = "std", target_os = "linux")))]
pub(super) unsafe fn release(start: NonNull<u8>, size: usize) {
    // SAFETY: `allocate` checked this same layout.
    unsafe {
        let layout = core::alloc::Layout::from_size_align_unchecked(size.max(1), PAGE as usize);
        alloc::alloc::dealloc(start.as_ptr(), layout);
    }
}
