//! What an array holds, and how many along each axis.

use alloc::boxed::Box;
use core::fmt;

use bytemuck::Pod;

use crate::base::error::{Error, Result};

const MAX_RANK: usize = 16;
const INLINE_RANK: usize = 4;

/// The type of an array's elements. It displays like `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ElementType {
    Bool,
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
    F8E4M3,
    F8E5M2,
}

impl ElementType {
    /// The bytes of one element.
    pub fn size(self) -> u64 {
        match self {
            Self::Bool | Self::U8 | Self::I8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&alloc::format!("{self:?}").to_ascii_lowercase())
    }
}

/// A Rust type that can be an array's element: the integers and floats, and with the features `half`
/// and `float8` those crates' types. Arrays of the other types are reached as bytes.
pub trait Element: Pod + super::Sealed {
    /// Which it is.
    const TYPE: ElementType;
}

macro_rules! elements {
    ($($rust:ty => $name:ident),+) => {
        $(impl super::Sealed for $rust {}
        impl Element for $rust {
            const TYPE: ElementType = ElementType::$name;
        })+
    };
}

elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64, f32 => F32, f64 => F64);
#[cfg(feature = "half")]
elements!(half::f16 => F16, half::bf16 => Bf16);
#[cfg(feature = "float8")]
elements!(float8::F8E4M3 => F8E4M3, float8::F8E5M2 => F8E5M2);

/// An array's element type and dimensions. It displays like `f32[2, 3]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    element: ElementType,
    dims: Dims,
    len: usize,
}

/// An array moves dozens of times on its way through a queue, so only the common ranks are inline.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Dims {
    Inline(heapless::Vec<usize, INLINE_RANK, u8>),
    Boxed(Box<[usize]>),
}

impl Dims {
    fn as_slice(&self) -> &[usize] {
        match self {
            Self::Inline(dims) => dims,
            Self::Boxed(dims) => dims,
        }
    }
}

impl fmt::Debug for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_slice().fmt(f)
    }
}

impl Shape {
    /// Fails with more than 16 dimensions, or more bytes than a slice can hold. No dimensions make a
    /// scalar.
    pub fn new(element: ElementType, dims: &[usize]) -> Result<Self> {
        let bad = |why| Error::BadShape(alloc::format!("the dimensions {dims:?} {why}").into());
        let product = || dims.iter().try_fold(1usize, |len, dim| len.checked_mul(*dim));
        let len = if dims.contains(&0) { Some(0) } else { product() };
        let len = len
            .filter(|len| *len <= isize::MAX as usize / element.size() as usize)
            .ok_or_else(|| bad("overflow"))?;
        let dims = match heapless::Vec::from_slice(dims) {
            Ok(few) => Dims::Inline(few),
            Err(_) if dims.len() <= MAX_RANK => Dims::Boxed(dims.into()),
            Err(_) => return Err(bad("are more than 16")),
        };
        Ok(Self { element, dims, len })
    }

    /// The same for a Rust type.
    pub fn of<T: Element>(dims: &[usize]) -> Result<Self> {
        Self::new(T::TYPE, dims)
    }

    /// The type of its elements.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// Its dimensions, outermost first.
    pub fn dims(&self) -> &[usize] {
        self.dims.as_slice()
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.len
    }

    /// The number of bytes.
    pub fn size(&self) -> u64 {
        self.byte_len() as u64
    }

    pub(crate) fn byte_len(&self) -> usize {
        self.len * self.element.size() as usize
    }

    /// Fails unless `len` elements of `T` are exactly what it describes.
    pub(crate) fn check<T: Element>(&self, len: usize) -> Result<()> {
        let agrees =
            T::TYPE == self.element && len.checked_mul(size_of::<T>()) == Some(self.byte_len());
        if agrees { Ok(()) } else { Err(Error::shape_mismatch(self, &Self::of::<T>(&[len])?)) }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.element, self.dims())
    }
}
