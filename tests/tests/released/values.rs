//! Shapes, arrays and values.

use crate::prelude::*;

fn array<'a>() {
    let _: fn(&'a [u8], Shape) -> Result<Array<&'a [u8]>> = Array::<&'a [u8]>::from_bytes;
    let _: fn(&'a mut [u8], Shape) -> Result<Array<&'a mut [u8]>> =
        Array::<&'a mut [u8]>::from_mut_bytes;
    let _: fn(&HostPool, Shape) -> Result<Array<HostBuffer<u8>>> = Array::<HostBuffer<u8>>::uninit;
    fn bytes<B: AsRef<[u8]>>() {
        let _: for<'s> fn(&'s Array<B>) -> &'s [u8] = Array::<B>::bytes;
    }
    fn as_slice<B: AsRef<[u8]>, T: Element>() {
        let _: for<'s> fn(&'s Array<B>) -> Result<&'s [T]> = Array::<B>::as_slice::<T>;
    }
    fn bytes_mut<B: AsMut<[u8]>>() {
        let _: for<'s> fn(&'s mut Array<B>) -> &'s mut [u8] = Array::<B>::bytes_mut;
    }
    fn as_mut_slice<B: AsMut<[u8]>, T: Element>() {
        let _: for<'s> fn(&'s mut Array<B>) -> Result<&'s mut [T]> = Array::<B>::as_mut_slice::<T>;
    }
    fn from_slice<'a, T: Element>() {
        let _: fn(&'a [T], &[usize]) -> Result<Array<&'a [u8]>> =
            Array::<&'a [u8]>::from_slice::<T>;
        let _: fn(&'a mut [T], &[usize]) -> Result<Array<&'a mut [u8]>> =
            Array::<&'a mut [u8]>::from_mut_slice::<T>;
        let _: fn(HostBuffer<T>, &[usize]) -> Result<Array<HostBuffer<u8>>> =
            Array::<HostBuffer<u8>>::from_buffer::<T>;
    }
    fn traits<B: Plain>() {
        implements!(Array<B>: Plain);
        implements!(Array<B>: Shaped, Debug);
    }
}

fn device_array() {
    let _: fn(&Stream, Shape) -> Result<DeviceArray> = DeviceArray::uninit;
    let _: for<'s> fn(&'s DeviceArray) -> &'s Shape = DeviceArray::device_shape;
    let _: for<'s> fn(&'s DeviceArray) -> &'s Buffer<u8> = DeviceArray::bytes;
    let _: fn(&mut DeviceArray, &Stream) -> Result<u64> = DeviceArray::address_for_write;
    let _: for<'s> fn(&'s DeviceArray) -> Option<&'s HostArray> = DeviceArray::host_copy;
    implements!(DeviceArray: Shared, Shaped, Debug);
    fn from_buffer<T: Element, I: Into<Buffer<T>>>() {
        let _: fn(I, &[usize]) -> Result<DeviceArray> = DeviceArray::from_buffer::<T>;
    }
    fn into_buffer<T: Element>() {
        let _: fn(DeviceArray) -> Result<Buffer<T>> = DeviceArray::into_buffer::<T>;
    }
}

fn device_value() {
    let _: fn(DeviceValue) -> Value<DeviceArray> = |same| same;
}

fn element() {
    implements!(u8: Element);
    implements!(u16: Element);
    implements!(u32: Element);
    implements!(u64: Element);
    implements!(i8: Element);
    implements!(i16: Element);
    implements!(i32: Element);
    implements!(i64: Element);
    implements!(f32: Element);
    implements!(f64: Element);
    fn traits<X: Element>() {
        implements!(X: Pod);
        let _: ElementType = X::TYPE;
    }
}

fn element_type() {
    let _ = |it: ElementType| {
        matches!(
            it,
            ElementType::Bool
                | ElementType::U8
                | ElementType::U16
                | ElementType::U32
                | ElementType::U64
                | ElementType::I8
                | ElementType::I16
                | ElementType::I32
                | ElementType::I64
                | ElementType::F16
                | ElementType::Bf16
                | ElementType::F32
                | ElementType::F64
        )
    };
    let _: fn(ElementType) -> u64 = ElementType::size;
    implements!(ElementType: Plain, Clone, Copy, Debug, PartialEq, Eq, Hash, Display);
}

fn host_array() {
    let _: fn(HostArray) -> Array<HostBuffer<u8>> = |same| same;
}

fn host_value() {
    let _: fn(HostValue) -> Value<HostArray> = |same| same;
}

fn shape() {
    let _: fn(ElementType, &[usize]) -> Result<Shape> = Shape::new;
    let _: fn(&Shape) -> ElementType = Shape::element;
    let _: for<'s> fn(&'s Shape) -> &'s [usize] = Shape::dims;
    let _: fn(&Shape) -> usize = Shape::count;
    let _: fn(&Shape) -> u64 = Shape::size;
    implements!(Shape: Plain, Clone, Debug, PartialEq, Eq, Hash, Display, Shaped);
    fn of<T: Element>() {
        let _: fn(&[usize]) -> Result<Shape> = Shape::of::<T>;
    }
}

fn shaped<X: Shaped>() {
    let _: Option<&dyn Shaped> = None;
    let _: for<'s> fn(&'s X) -> &'s Shape = <X as Shaped>::shape;
}

fn value() {
    implements!(Value<Shape>: Display);
    fn array<A>() {
        let _: fn(A) -> Value<A> = Value::Array;
        let _: fn(Vec<Value<A>>) -> Value<A> = Value::Tuple;
        let _ = |it: Value<A>| match it {
            Value::Array(..) | Value::Tuple(..) => (),
        };
        fn arrays<A>(value: &Value<A>) -> impl Iterator<Item = &A> {
            value.arrays()
        }
        fn arrays_mut<A>(value: &mut Value<A>) -> impl Iterator<Item = &mut A> {
            value.arrays_mut()
        }
        fn into_arrays<A>(value: Value<A>) -> impl Iterator<Item = A> {
            value.into_arrays()
        }
        implements!(for A, Value<A>: From<A>);
    }
    fn tuple<A, I: IntoIterator<Item = A>>() {
        let _: fn(I) -> Value<A> = Value::<A>::tuple;
    }
    fn try_map<A, B, E, I: FnMut(&A) -> Result<B, E>>() {
        let _: fn(&Value<A>, I) -> Result<Value<B>, E> = Value::<A>::try_map::<B, E>;
    }
    fn shape<A: Shaped>() {
        let _: fn(&Value<A>) -> Value<Shape> = Value::<A>::shape;
        let _: fn(&Value<A>) -> u64 = Value::<A>::size;
    }
    fn traits<A: Plain + Clone + Debug + PartialEq + Eq>() {
        implements!(Value<A>: Plain, Clone, Debug, PartialEq, Eq);
    }
}
