//! A copy whose target goes straight to memory, for bytes that the device will read next.
//!
//! An ordinary copy leaves them in the caches of the copying cores. The device's reads then have to
//! fetch them from there, which also stalls the driver's calls on other threads.

/// Copies `from` to `to`, which is as long.
#[cfg(target_arch = "x86_64")]
pub(super) fn copy(to: &mut [u8], from: &[u8]) {
    use core::arch::x86_64::{
        __m128i, _MM_HINT_T1, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128,
    };

    /// The processor's own prefetch stops at the end of each page.
    const AHEAD: usize = 4096;

    #[repr(C, align(64))]
    struct Line([__m128i; 4]);

    // SAFETY: any bytes are a valid line.
    let (head, lines, tail) = unsafe { to.align_to_mut::<Line>() };
    let (first, rest) = from.split_at(head.len());
    let (middle, last) = rest.split_at(size_of_val(lines));
    head.copy_from_slice(first);
    tail.copy_from_slice(last);
    for (line, source) in lines.iter_mut().zip(middle.chunks_exact(size_of::<Line>())) {
        // SAFETY: a prefetch takes any address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(source.as_ptr().wrapping_add(AHEAD).cast()) };
        for (word, source) in line.0.iter_mut().zip(source.chunks_exact(size_of::<__m128i>())) {
            // SAFETY: every x86-64 has these, both sides are a word long, and the fence follows.
            unsafe { _mm_stream_si128(word, _mm_loadu_si128(source.as_ptr().cast())) };
        }
    }
    // SAFETY: every x86-64 has it.
    unsafe { _mm_sfence() };
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn copy(to: &mut [u8], from: &[u8]) {
    to.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    #[test]
    fn any_span_is_copied_exactly() {
        let from: Vec<u8> = (0..70_000).map(|at| (at % 251) as u8 + 1).collect();
        for (start, len) in (0..65).flat_map(|at| [0, 1, 63, 64, 200, 66_000].map(|len| (at, len)))
        {
            let (mut to, mut expected) = (alloc::vec![0; 70_000], alloc::vec![0; 70_000]);
            super::copy(&mut to[start..][..len], &from[3..][..len]);
            expected[start..][..len].copy_from_slice(&from[3..][..len]);
            assert!(to == expected, "{len} bytes at {start}");
        }
    }
}
