//! Shaped values: nested tuples of typed arrays, which are transferred as one.

mod array;
mod transfer;

use alloc::vec::Vec;
use core::fmt;

pub use array::{Array, DeviceArray, HostArray};

use crate::base::Sealed;
use crate::base::error::{Error, Result};
use crate::base::shape::Shape;

/// An array, or a tuple of values. `A` is a kind of array, or a [`Shape`].
///
/// ```
/// use tightfit_core::{Array, Value};
///
/// let (pixels, labels) = ([0.5f32; 6], [1u8, 0]);
/// let batch = Value::tuple([Array::from_slice(&pixels, &[2, 3])?, Array::from_slice(&labels, &[2])?]);
/// assert_eq!(batch.shape().to_string(), "(f32[2, 3], u8[2])");
/// # Ok::<(), tightfit_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value<A> {
    /// One array.
    Array(A),
    /// Any number of values.
    Tuple(Vec<Value<A>>),
}

/// A value in a host pool.
pub type HostValue = Value<HostArray>;
/// A value on the device.
pub type DeviceValue = Value<DeviceArray>;

impl Sealed for Shape {}
impl<B> Sealed for Array<B> {}
impl Sealed for DeviceArray {}

/// What has a shape: every kind of array, and a shape itself.
pub trait Shaped: Sealed {
    /// Its shape on the host.
    fn shape(&self) -> &Shape;
}

impl Shaped for Shape {
    fn shape(&self) -> &Shape {
        self
    }
}

impl<A> From<A> for Value<A> {
    fn from(array: A) -> Self {
        Self::Array(array)
    }
}

/// Visits a tree's arrays from left to right. `split` tells an array from a tuple's items.
fn walk<V, A, I: DoubleEndedIterator<Item = V>>(
    root: V,
    split: impl Fn(V) -> Result<A, I>,
) -> impl Iterator<Item = A> {
    // A lone array, the common case, needs no stack.
    let (mut root, mut stack) = (Some(root), Vec::new());
    core::iter::from_fn(move || {
        loop {
            match split(root.take().or_else(|| stack.pop())?) {
                Ok(array) => return Some(array),
                Err(items) => stack.extend(items.rev()),
            }
        }
    })
}

impl<A> Value<A> {
    /// A tuple of arrays. For a nested one, use [`Value::Tuple`].
    pub fn tuple(arrays: impl IntoIterator<Item = A>) -> Self {
        Self::Tuple(arrays.into_iter().map(Self::Array).collect())
    }

    /// Its arrays, from left to right.
    pub fn arrays(&self) -> impl Iterator<Item = &A> {
        walk(self, |value| match value {
            Self::Array(array) => Ok(array),
            Self::Tuple(items) => Err(items.iter()),
        })
    }

    /// Its arrays, from left to right.
    pub fn arrays_mut(&mut self) -> impl Iterator<Item = &mut A> {
        walk(self, |value| match value {
            Self::Array(array) => Ok(array),
            Self::Tuple(items) => Err(items.iter_mut()),
        })
    }

    /// Its arrays, from left to right.
    pub fn into_arrays(self) -> impl Iterator<Item = A> {
        walk(self, |value| match value {
            Self::Array(array) => Ok(array),
            Self::Tuple(items) => Err(items.into_iter()),
        })
    }

    /// A value of the same structure, with `convert` applied to each array from left to right.
    pub fn try_map<B, E>(
        &self,
        mut convert: impl FnMut(&A) -> Result<B, E>,
    ) -> Result<Value<B>, E> {
        fn map<A, B, E>(
            value: &Value<A>,
            convert: &mut impl FnMut(&A) -> Result<B, E>,
        ) -> Result<Value<B>, E> {
            match value {
                Value::Array(array) => convert(array).map(Value::Array),
                Value::Tuple(items) => items
                    .iter()
                    .map(|item| map(item, convert))
                    .collect::<Result<_, _>>()
                    .map(Value::Tuple),
            }
        }
        map(self, &mut convert)
    }
}

impl<A: Shaped> Value<A> {
    /// Its structure, and each array's shape on the host.
    pub fn shape(&self) -> Value<Shape> {
        let Ok(shape) =
            self.try_map(|array| Ok::<_, core::convert::Infallible>(array.shape().clone()));
        shape
    }

    /// The bytes of all its arrays.
    pub fn size(&self) -> u64 {
        self.arrays().fold(0, |sum: u64, array| sum.saturating_add(array.shape().size()))
    }

    /// Fails, showing both shapes, unless `source` can be copied into this value.
    pub(crate) fn accept(&self, source: &Value<impl Shaped>) -> Result<()> {
        fn same(a: &Value<impl Shaped>, b: &Value<impl Shaped>) -> bool {
            match (a, b) {
                (Value::Array(a), Value::Array(b)) => a.shape() == b.shape(),
                (Value::Tuple(a), Value::Tuple(b)) => {
                    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
                }
                _ => false,
            }
        }
        let mismatch = || Error::shape_mismatch(&self.shape(), &source.shape());
        same(self, source).then_some(()).ok_or_else(mismatch)
    }

    /// Runs `copy` on each array and its counterpart in `source`, if that has the same shape.
    pub(crate) fn copy_each<S: Shaped>(
        &mut self,
        source: &Value<S>,
        mut copy: impl FnMut(&mut A, &S) -> Result<()>,
    ) -> Result<()> {
        self.accept(source)?;
        self.arrays_mut().zip(source.arrays()).try_for_each(|(to, from)| copy(to, from))
    }
}

impl fmt::Display for Value<Shape> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Array(shape) => shape.fmt(f),
            Self::Tuple(items) => {
                f.write_str("(")?;
                for (index, item) in items.iter().enumerate() {
                    write!(f, "{}{item}", if index > 0 { ", " } else { "" })?;
                }
                f.write_str(if items.len() == 1 { ",)" } else { ")" })
            }
        }
    }
}
