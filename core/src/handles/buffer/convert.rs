//! A buffer as another type, and as a raw allocation.

use bytemuck::Pod;

use super::{Buffer, WHOLE, cast_len};
use crate::arena::Owner;
use crate::base::addr::size_of_array;
use crate::base::error::{Error, Result};
use crate::base::rejected::Rejected;
use crate::handles::stream::Stream;

impl<T: Pod> Buffer<T> {
    /// The same bytes as another type. It comes back as the error unless they are aligned for that, and
    /// whole elements of it.
    #[expect(clippy::result_large_err, reason = "it is no larger than the result")]
    pub fn cast<U: Pod>(self) -> Result<Buffer<U>, Self> {
        match cast_len::<U>(self.raw.addr, self.size()) {
            Some(len) => Ok(self.recast(len)),
            None => Err(self),
        }
    }

    /// Gives its memory up as a [raw allocation](Stream::allocate) of its own stream, which is made to
    /// wait for its other users. An empty buffer gives 0.
    ///
    /// It comes back with the error if it is growable, asleep or in use by a graph.
    pub fn into_raw(mut self) -> Result<u64, Rejected<Self>> {
        match self.disown() {
            Ok(()) => Ok(core::mem::take(&mut self.raw.addr)),
            Err(error) => Err(Rejected::new(error, Some(self))),
        }
    }

    fn disown(&mut self) -> Result<()> {
        let own = self.raw.stream.clone();
        if self.raw.max_size.is_some() || self.raw.uses.of(WHOLE).has_graph() {
            let why = "a growable buffer, or one that a graph uses, cannot become a raw allocation";
            return Err(Error::Unsupported(why.into()));
        }
        own.shared.pool.observe(own.timeline.refuse_capture())?;
        match self.address_for_write(&own)? {
            0 => Ok(()),
            addr => own.shared.pool.change_owner(addr, Owner::Buffer, Owner::Raw),
        }
    }

    /// Takes over a raw allocation of `stream` as `len` elements.
    ///
    /// # Errors
    ///
    /// If there is none at `addr`, or it is another stream's, too small or not aligned for `T`.
    ///
    /// # Safety
    ///
    /// If a live raw allocation starts at `addr`, it is the caller's. All work that uses it is queued on
    /// `stream`, or `stream` has been made to wait for it.
    pub unsafe fn from_raw(stream: &Stream, addr: u64, len: usize) -> Result<Self> {
        let (pool, size) = (&stream.shared.pool, size_of_array::<T>(len)?);
        if (addr, size) == (0, 0) {
            return Ok(Self::at(0, len, stream, None));
        }
        let block = pool.record(addr).ok_or(Error::UnknownAddress(addr))?;
        let why = match () {
            () if block.facts.stream != stream.id() => "is another stream's",
            () if block.facts.requested_size < size => "is too small for that many elements",
            () if !addr.is_multiple_of(align_of::<T>() as u64) => "is not aligned for that type",
            () => {
                pool.change_owner(addr, Owner::Raw, Owner::Buffer)?;
                return Ok(Self::at(addr, len, &Stream { tag: block.tag, ..stream.clone() }, None));
            }
        };
        Err(Error::Unsupported(alloc::format!("the allocation at {addr:#x} {why}").into()))
    }
}
