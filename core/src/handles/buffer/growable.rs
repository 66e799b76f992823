//! Buffers that grow and shrink in place.

use core::panic::Location;

use bytemuck::Pod;

use super::{Buffer, WHOLE};
use crate::arena::Owner;
use crate::base::addr::{QUANTUM, check_alignment, size_of_array};
use crate::base::error::{Error, Result};
use crate::handles::stream::Stream;

impl Stream {
    /// An empty buffer that can [grow](Buffer::resize) to `max_len` elements. It takes addresses for all
    /// of them now, and memory only as it grows. So its address never changes and nothing is copied.
    ///
    /// It needs best fit on virtual memory, and gets no guards or poison.
    #[track_caller]
    pub fn growable<T: Pod>(&self, max_len: usize) -> Result<Buffer<T>> {
        let most = size_of_array::<T>(max_len)?.max(1);
        let align = check_alignment(QUANTUM.max(align_of::<T>() as u64))?;
        let request = self.request(Owner::Growable, None, (most, align));
        let addr = self.shared.open_growable(request, Location::caller())?;
        let mut buffer = Buffer::at(addr, 0, self, None);
        buffer.raw.max_size = Some(size_of_array::<T>(max_len)?);
        Ok(buffer)
    }
}

impl<T: Pod> Buffer<T> {
    /// The most elements that it can have. That is its length, unless it is [growable](Stream::growable).
    pub fn max_len(&self) -> usize {
        let count = |size: u64| size.checked_div(size_of::<T>() as u64).unwrap_or(u64::MAX);
        self.raw.max_size.map_or(self.len, |size| count(size).try_into().unwrap_or(usize::MAX))
    }

    /// Changes the length of a [growable](Stream::growable) buffer. New elements hold whatever their
    /// memory held before. After an error nothing has changed.
    ///
    /// A step within its last page calls no driver. The pages that it no longer needs go back to the
    /// pool behind the work queued so far, and once every graph that has used it is gone.
    #[track_caller]
    pub fn resize(&mut self, len: usize) -> Result<()> {
        if len > self.max_len() || (len != self.len && self.raw.max_size.is_none()) {
            return Err(match self.raw.max_size {
                Some(_) => Error::PastMaximum { len, max_len: self.max_len() },
                None => Error::Unsupported("only a growable buffer can change its length".into()),
            });
        }
        if len != self.len {
            let (stream, size) = (&self.raw.stream, size_of_array::<T>(len)?);
            let (shared, is_growth) = (&stream.shared, len > self.len);
            if is_growth
                && shared.is_plain
                && shared.pool.grow_warm(stream.tag, self.raw.addr, size)
            {
                self.len = len;
                return Ok(());
            }
            let users = (!is_growth).then(|| self.raw.all_users());
            let request = stream.request(Owner::Growable, None, (size, QUANTUM));
            shared.resize((self.raw.addr, self.size()), request, users, Location::caller())?;
            if !is_growth {
                self.raw.uses.of(WHOLE).end_uses();
            }
            self.len = len;
        }
        Ok(())
    }

    /// Grows it by `more` elements, which `fill` gets. If that fails, it shrinks again.
    #[track_caller]
    pub(crate) fn extend_with(
        &mut self,
        more: usize,
        fill: impl FnOnce(super::BufferViewMut<'_, T>) -> Result<()>,
    ) -> Result<()> {
        let len = self.len;
        self.resize(len.checked_add(more).ok_or(Error::SizeOverflow(more))?)?;
        self.view_mut(len..).map_or(Ok(()), fill).inspect_err(|_| _ = self.resize(len))
    }

    /// [Grows](Self::resize) it by a copy of `from`, which is queued on `stream`.
    #[track_caller]
    pub fn extend_from_view(
        &mut self,
        stream: &Stream,
        from: super::BufferView<'_, T>,
    ) -> Result<()> {
        self.extend_with(from.len(), |mut end| end.copy_from(stream, from))
    }
}
