//! Parts of a buffer, as arguments of cudarc's launches and libraries.

use std::ops::{Deref, DerefMut, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice};
use tightfit_core::{Result, Stream};

use crate::buffer::Buffer;
use crate::pointer::{self, KernelArg, Pointer, check_launch};

/// Some elements of a [`Buffer`], to read. It dereferences to the plain view for everything else.
#[derive(Debug)]
pub struct View<'a, T> {
    plain: tightfit_core::BufferView<'a, T>,
    made_on: &'a Arc<CudaStream>,
}

/// Some elements of a [`Buffer`], to write. It dereferences to the plain view for everything else.
#[derive(Debug)]
pub struct ViewMut<'a, T> {
    plain: tightfit_core::BufferViewMut<'a, T>,
    made_on: &'a Arc<CudaStream>,
}

impl<T> Buffer<T> {
    /// The elements in `range`. `None` if it is out of bounds.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Option<View<'_, T>> {
        Some(View { plain: self.plain.view(range)?, made_on: &self.made_on })
    }

    /// The elements in `range`, to write. `None` if it is out of bounds.
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Option<ViewMut<'_, T>> {
        Some(ViewMut { plain: self.plain.view_mut(range)?, made_on: &self.made_on })
    }
}

impl<'a, T> View<'a, T> {
    /// See [`Buffer::on`].
    pub fn on(&self, stream: &Stream) -> Result<KernelArg<'_>> {
        check_launch(stream).and_then(|()| self.plain.address_for_read(stream))?;
        Ok(KernelArg(self.plain.address_slot()))
    }

    /// See [`tightfit_core::BufferView::cast`].
    pub fn cast<U: Pod>(self) -> Option<View<'a, U>> {
        Some(View { plain: self.plain.cast()?, made_on: self.made_on })
    }
}

impl<'a, T> ViewMut<'a, T> {
    /// See [`Buffer::on_mut`].
    pub fn on_mut(&mut self, stream: &Stream) -> Result<KernelArg<'_>> {
        check_launch(stream).and_then(|()| self.plain.address_for_write(stream))?;
        Ok(KernelArg(self.plain.address_slot()))
    }

    /// See [`tightfit_core::BufferViewMut::view_mut`].
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Option<ViewMut<'_, T>> {
        Some(ViewMut { plain: self.plain.view_mut(range)?, made_on: self.made_on })
    }

    /// See [`tightfit_core::BufferViewMut::split_at`].
    pub fn split_at(self, mid: usize) -> Option<(Self, Self)> {
        let ((left, right), made_on) = (self.plain.split_at(mid)?, self.made_on);
        Some((Self { plain: left, made_on }, Self { plain: right, made_on }))
    }

    /// See [`tightfit_core::BufferView::cast`].
    pub fn cast<U: Pod>(self) -> Option<ViewMut<'a, U>> {
        Some(ViewMut { plain: self.plain.cast()?, made_on: self.made_on })
    }
}

macro_rules! readable {
    ($($view:ident: $plain:ident, $read:expr),+) => {$(
        impl<T> DeviceSlice<T> for $view<'_, T> {
            fn len(&self) -> usize {
                self.plain.len()
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.made_on
            }
        }

        impl<T> DevicePtr<T> for $view<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> Pointer<'a> {
                pointer::for_read($read(&self.plain), stream)
            }
        }

        impl<'a, T> Deref for $view<'a, T> {
            type Target = tightfit_core::$plain<'a, T>;

            fn deref(&self) -> &Self::Target {
                &self.plain
            }
        }
    )+};
}

readable!(View: BufferView, Clone::clone, ViewMut: BufferViewMut, tightfit_core::BufferViewMut::as_view);

impl<T> DerefMut for ViewMut<'_, T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.plain
    }
}

impl<T> DevicePtrMut<T> for ViewMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Pointer<'a> {
        pointer::for_write(&mut self.plain, stream)
    }
}
