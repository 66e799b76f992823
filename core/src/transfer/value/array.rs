//! Arrays with a shape, on the host and on the device. The bytes always match the shape.

use alloc::boxed::Box;
use core::fmt;
use core::panic::Location;

use bytemuck::{try_cast_slice, try_cast_slice_mut};

use super::Shaped;
use crate::base::error::{Error, Result};
use crate::base::report::Caller;
use crate::base::shape::{Element, Shape};
use crate::handles::buffer::Buffer;
use crate::handles::stream::Stream;
use crate::host::{HostBuffer, HostPool};
use crate::transfer::Direction;

/// An array on the host. Its bytes are borrowed, as `&[u8]` or `&mut [u8]`, or owned as in
/// [`HostArray`].
pub struct Array<B> {
    shape: Shape,
    pub(in crate::transfer) bytes: B,
}

/// An array in a host pool.
pub type HostArray = Array<HostBuffer<u8>>;

impl<B: AsRef<[u8]>> Array<B> {
    fn checked(shape: Shape, bytes: B) -> Result<Self> {
        match bytes.as_ref().len() {
            len if len == shape.byte_len() => Ok(Self { shape, bytes }),
            len => Err(Error::shape_mismatch(&shape, &Shape::of::<u8>(&[len])?)),
        }
    }

    /// Its bytes.
    pub fn bytes(&self) -> &[u8] {
        self.bytes.as_ref()
    }

    /// Its elements. Fails unless they are `T`s, and aligned as such.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.shape.check::<T>(self.shape.count())?;
        let bytes = self.bytes();
        if bytes.is_empty() { Ok(&[]) } else { try_cast_slice(bytes).map_err(misaligned) }
    }
}

fn misaligned(_: bytemuck::PodCastError) -> Error {
    Error::BadShape("the array's bytes are not aligned for its elements".into())
}

impl<B: AsMut<[u8]>> Array<B> {
    /// Its bytes.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.bytes.as_mut()
    }

    /// Its elements. Fails unless they are `T`s, and aligned as such.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.shape.check::<T>(self.shape.count())?;
        let bytes = self.bytes_mut();
        if bytes.is_empty() { Ok(&mut []) } else { try_cast_slice_mut(bytes).map_err(misaligned) }
    }
}

impl<'a> Array<&'a [u8]> {
    /// Borrows elements. Fails unless there are as many as `dims` describe.
    pub fn from_slice<T: Element>(data: &'a [T], dims: &[usize]) -> Result<Self> {
        let shape = Shape::of::<T>(dims)?;
        shape.check::<T>(data.len())?;
        Self::checked(shape, bytemuck::cast_slice(data))
    }

    /// Borrows bytes, for any element type. Fails unless there are as many as `shape` describes.
    pub fn from_bytes(bytes: &'a [u8], shape: Shape) -> Result<Self> {
        Self::checked(shape, bytes)
    }
}

impl<'a> Array<&'a mut [u8]> {
    /// Like [`from_slice`](Array::from_slice), as a destination.
    pub fn from_mut_slice<T: Element>(data: &'a mut [T], dims: &[usize]) -> Result<Self> {
        let shape = Array::from_slice(data, dims)?.shape;
        Self::checked(shape, bytemuck::cast_slice_mut(data))
    }

    /// Like [`from_bytes`](Array::from_bytes), as a destination.
    pub fn from_mut_bytes(bytes: &'a mut [u8], shape: Shape) -> Result<Self> {
        Self::checked(shape, bytes)
    }
}

impl HostArray {
    /// An array that holds whatever its memory held before.
    pub fn uninit(pool: &HostPool, shape: Shape) -> Result<Self> {
        Ok(Self { bytes: pool.uninit(shape.byte_len())?, shape })
    }

    /// Takes over a buffer. Fails unless it has as many elements as `dims` describe.
    pub fn from_buffer<T: Element>(buffer: HostBuffer<T>, dims: &[usize]) -> Result<Self> {
        Ok(Self { shape: Array::from_slice(&buffer, dims)?.shape, bytes: buffer.into_bytes() })
    }
}

impl<B> Shaped for Array<B> {
    fn shape(&self) -> &Shape {
        &self.shape
    }
}

impl<B> fmt::Debug for Array<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array({})", self.shape)
    }
}

/// An array on the device. Streams are ordered for it as for any [`Buffer`].
pub struct DeviceArray {
    /// As the host knows it. Transfers match by this.
    shape: Shape,
    /// Where the runtime's hook gave it another. The rare parts are boxed, as values move often.
    device_shape: Option<Box<Shape>>,
    buffer: Buffer<u8>,
    /// The same contents on the host, until the next write. A copy may still be reading it.
    /// With the era of its memory at the upload.
    pub(super) kept: Option<Box<(HostArray, Option<u64>)>>,
}

impl DeviceArray {
    /// An array that holds whatever its memory held before.
    #[track_caller]
    pub fn uninit(stream: &Stream, shape: Shape) -> Result<Self> {
        Self::uninit_for(Location::caller(), stream, shape)
    }

    pub(super) fn uninit_for(caller: Caller, stream: &Stream, shape: Shape) -> Result<Self> {
        let device_shape = Self::reshaped(stream, &shape)?;
        let buffer = Buffer::new(stream, shape.byte_len(), caller)?;
        Ok(Self { buffer, shape, device_shape, kept: None })
    }

    /// A new array with a copy of `from` queued, as [`Buffer::filled`] makes it. The caller keeps
    /// `from` from being changed until the stream's fence.
    pub(super) fn uploaded(caller: Caller, stream: &Stream, from: &mut HostArray) -> Result<Self> {
        let device_shape = Self::reshaped(stream, &from.shape)?;
        let buffer = Buffer::filled(stream, from.bytes.count(), caller, |addr| {
            // SAFETY: the block is new, as long as `from`, and this stream's.
            unsafe { stream.enqueue(Direction::Up, addr, &mut from.bytes) }
        })?;
        Ok(Self { buffer, shape: from.shape.clone(), device_shape, kept: None })
    }

    fn reshaped(stream: &Stream, shape: &Shape) -> Result<Option<Box<Shape>>> {
        let Some(hook) = &stream.shared.device_shape else { return Ok(None) };
        let other = hook(shape);
        if (other.element(), other.count()) != (shape.element(), shape.count()) {
            return Err(Error::shape_mismatch(shape, &other));
        }
        Ok(Some(Box::new(other)))
    }

    /// Takes over a buffer. Fails unless it has as many elements as `dims` describe.
    pub fn from_buffer<T: Element>(buffer: impl Into<Buffer<T>>, dims: &[usize]) -> Result<Self> {
        let (shape, buffer) = (Shape::of::<T>(dims)?, buffer.into());
        shape.check::<T>(buffer.len())?;
        Ok(Self { buffer: buffer.recast(shape.byte_len()), shape, device_shape: None, kept: None })
    }

    /// Its elements as a buffer. Fails unless they are `T`s.
    pub fn into_buffer<T: Element>(self) -> Result<Buffer<T>> {
        self.shape.check::<T>(self.shape.count())?;
        Ok(self.buffer.recast(self.shape.count()))
    }

    /// Its shape on the device: that on the host, unless the runtime's
    /// [hook](crate::RuntimeBuilder::device_shape) gave it another.
    pub fn device_shape(&self) -> &Shape {
        self.device_shape.as_deref().unwrap_or(&self.shape)
    }

    /// Its bytes, for work that reads them.
    pub fn bytes(&self) -> &Buffer<u8> {
        &self.buffer
    }

    /// See [`Buffer::address_for_write`]. It ends the [host copy](Self::host_copy).
    pub fn address_for_write(&mut self, stream: &Stream) -> Result<u64> {
        self.bytes_mut().address_for_write(stream)
    }

    /// Not public, since a buffer of another length could be swapped in.
    pub(crate) fn bytes_mut(&mut self) -> &mut Buffer<u8> {
        self.kept = None;
        &mut self.buffer
    }

    /// The host copy that its upload [kept](Stream::upload_and_keep), unless it was written since.
    /// Nor is there one while its tag sleeps, or after a discard.
    pub fn host_copy(&self) -> Option<&HostArray> {
        let is_current = |era: &Option<u64>| era.is_some() && *era == self.buffer.stream().era();
        self.kept.as_deref().filter(|(_, era)| is_current(era)).map(|(copy, _)| copy)
    }
}

impl Shaped for DeviceArray {
    fn shape(&self) -> &Shape {
        &self.shape
    }
}

impl fmt::Debug for DeviceArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceArray({} at {:#x})", self.device_shape(), self.buffer.address())
    }
}
