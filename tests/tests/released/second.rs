//! What the second release added.

use crate::prelude::*;

fn buffer<T: Pod, U: Pod>() {
    let _: fn(&Stream, usize) -> Result<Buffer<T>> = Stream::growable::<T>;
    let _: fn(&Buffer<T>) -> usize = Buffer::max_len;
    let _: fn(&mut Buffer<T>, usize) -> Result<()> = Buffer::resize;
    let _: fn(&mut Buffer<T>, &Stream, &[T]) -> Result<()> = Buffer::extend_from_slice;
    let _: fn(&mut Buffer<T>, &Stream, BufferView<'_, T>) -> Result<()> = Buffer::extend_from_view;
    let _: fn(Buffer<T>) -> Result<Buffer<U>, Buffer<T>> = Buffer::cast::<U>;
    let _: fn(Buffer<T>) -> Result<u64, Rejected<Buffer<T>>> = Buffer::into_raw;
    let _: unsafe fn(&Stream, u64, usize) -> Result<Buffer<T>> = Buffer::from_raw;
}

fn view<'a, T: 'a, U: Pod, R: RangeBounds<usize>>() {
    type View<'a, T> = BufferView<'a, T>;
    let _: fn(&'a Buffer<T>) -> View<'a, T> = Buffer::as_view;
    let _: fn(&'a Buffer<T>, R) -> Option<View<'a, T>> = Buffer::view;
    let _: fn(View<'a, T>, R) -> Option<View<'a, T>> = View::view;
    let _: fn(View<'a, T>) -> Option<View<'a, U>> = View::cast::<U>;
    let _: fn(&View<'a, T>) -> usize = View::len;
    let _: fn(&View<'a, T>) -> bool = View::is_empty;
    let _: fn(&View<'a, T>) -> u64 = View::size;
    let _: fn(&View<'a, T>, &Stream) -> Result<u64> = View::address_for_read;
    let _: fn(&View<'a, U>, &Stream) -> Result<Vec<U>> = View::download;
    let _: fn(&View<'a, U>, &Stream, &mut [U]) -> Result<()> = View::read;
    let _: fn(&View<'a, U>, &Stream, HostBuffer<U>) -> Started<U> = View::start_read;
    implements!(View<'_, T>: Clone, Copy, Debug);
    implements!(View<'_, u8>: Shared);
}

type Started<T> = Result<Transfer<HostBuffer<T>>, Rejected<HostBuffer<T>>>;

fn view_mut<'a, T: 'a, U: Pod, R: RangeBounds<usize>>() {
    type Mut<'a, T> = BufferViewMut<'a, T>;
    let _: fn(&'a mut Buffer<T>) -> Mut<'a, T> = Buffer::as_view_mut;
    let _: fn(&'a mut Buffer<T>, R) -> Option<Mut<'a, T>> = Buffer::view_mut;
    let _: for<'s> fn(&'s Mut<'a, T>) -> BufferView<'s, T> = Mut::as_view;
    let _: for<'s> fn(&'s mut Mut<'a, T>, R) -> Option<Mut<'s, T>> = Mut::view_mut;
    let _: fn(Mut<'a, T>, usize) -> Option<(Mut<'a, T>, Mut<'a, T>)> = Mut::split_at;
    let _: fn(Mut<'a, T>) -> Option<Mut<'a, U>> = Mut::cast::<U>;
    let _: fn(&Mut<'a, T>) -> usize = Mut::len;
    let _: fn(&Mut<'a, T>) -> bool = Mut::is_empty;
    let _: fn(&mut Mut<'a, T>, &Stream) -> Result<u64> = Mut::address_for_write;
    let _: fn(&mut Mut<'a, T>, &Stream, u8) -> Result<()> = Mut::fill_bytes;
    let _: fn(&mut Mut<'a, T>, &Stream, BufferView<'_, T>) -> Result<()> = Mut::copy_from;
    let _: fn(&mut Mut<'a, U>, &Stream, BufferView<'_, U>) -> Result<()> = Mut::copy_from_peer;
    let _: fn(&mut Mut<'a, U>, &Stream, &[U]) -> Result<()> = Mut::write;
    let _: fn(&mut Mut<'a, U>, &Stream, HostBuffer<U>) -> Started<U> = Mut::start_write;
    implements!(Mut<'_, T>: Debug);
    implements!(Mut<'_, u8>: Shared);
}

fn tags() {
    let _: fn(RuntimeBuilder, u64) -> RuntimeBuilder = RuntimeBuilder::overflow;
    let _: fn(&Runtime, &str) -> Result<Tag> = Runtime::tag;
    let _: fn(&Runtime) -> Vec<Tag> = Runtime::tags;
    let _: unsafe fn(&Runtime, Contents) -> Result<()> = Runtime::sleep;
    let _: fn(&Runtime) -> Result<()> = Runtime::wake;
    let _: unsafe fn(&Runtime) -> Result<u64> = Runtime::rebalance;
    let _: fn(&Runtime) -> Counters = Runtime::counters;
    let _: fn(&Stream, &Tag) -> Result<Stream> = Stream::tagged;
    let _: fn(&Tag) -> &str = Tag::name;
    let _: fn(&Tag) -> Stats = Tag::stats;
    let _: fn(&Tag) -> Counters = Tag::counters;
    let _: fn(&Tag, bool) = Tag::set_cold;
    let _: fn(&Tag) -> bool = Tag::is_asleep;
    let _: unsafe fn(&Tag, Contents) -> Result<()> = Tag::sleep;
    let _: fn(&Tag) -> Result<()> = Tag::wake;
    let _ = [Contents::Keep, Contents::Discard];
    implements!(Tag: Shared, Clone, Debug);
    implements!(Contents: Plain, Clone, Copy, Debug, PartialEq, Eq);
}

fn facts(error: Error) {
    field!(Counters, failed_requests: u64);
    field!(Counters, waits: u64);
    field!(Counters, page_moves: u64);
    field!(Counters, driver_calls: u64);
    field!(Counters, driver_time: Duration);
    field!(Counters, reserved: u64);
    field!(Counters, host: u64);
    implements!(Counters: Plain, Clone, Copy, Debug, Default, PartialEq, Eq);
    field!(Stats, host: u64);
    field!(Stats, peak_host: u64);
    field!(Stats, host_in_use: u64);
    field!(Stats, asleep: u64);
    field!(Overflow, requested: u64);
    field!(Overflow, host: u64);
    field!(Overflow, site: Site);
    implements!(Overflow: Shared, Clone, Debug, Display, PartialEq, Eq);
    let _: fn(Overflow) -> Report = Report::Overflow;
    field!(OutOfMemory, overflow_needed: Option<u64>);
    field!(Allocation, tag: Option<Arc<str>>);
    let _ = [ElementType::F8E4M3, ElementType::F8E5M2];
    implements!(float8::F8E4M3: Element);
    implements!(float8::F8E5M2: Element);
    match error {
        Error::Asleep { tag, .. } => drop::<Option<Box<str>>>(tag),
        Error::PastMaximum { len, max_len, .. } => _ = [len, max_len, 0usize],
        _ => {}
    }
}

fn labels<'a, L: Send + 'static, B: AsRef<[u8]> + AsMut<[u8]> + Send + Sync + 'a>() {
    let _: fn(&Runtime) -> Result<Infeed<L>> = Infeed::labelled::<L>;
    let _: fn(&'a Infeed<L>, &'a Value<Array<B>>, L) -> Operation<'a, ()> = Infeed::push_labelled;
    let _: fn(&'a Infeed<L>, &'a Value<Shape>) -> Operation<'a, Slot<'a, L>> = Infeed::reserve;
    let _: fn(Slot<'a, L>, L) -> Result<(), Rejected<HostValue>> = Slot::commit_labelled;
    let _: fn(&'a Infeed<L>, &'a Stream) -> Operation<'a, (DeviceValue, L)> = Infeed::pop_labelled;
    let _: fn(&'a Infeed<L>, &'a Stream, &'a mut DeviceValue) -> Operation<'a, L> =
        Infeed::pop_into;
    let _: fn(&Runtime) -> Result<Outfeed<L>> = Outfeed::labelled::<L>;
    let _: fn(&'a Outfeed<L>, &'a DeviceValue, L) -> Operation<'a, ()> = Outfeed::push_labelled;
    let _: fn(&'a Outfeed<L>) -> Operation<'a, (HostValue, L)> = Outfeed::pop_labelled;
    let _: fn(&'a Outfeed<L>, &'a mut Value<Array<B>>) -> Operation<'a, L> = Outfeed::pop_into;
    implements!(Infeed<L>: Shared, Clone, Debug);
    implements!(Outfeed<L>: Shared, Clone, Debug);
}

/// It compiles only while the trait asks for nothing more.
struct Pages;

// SAFETY: it makes no page.
unsafe impl HostPages for Pages {
    fn create_host_page(&self, _size: u64) -> DeviceResult<u64> {
        Err(DeviceError::new(DeviceErrorKind::Failed, "it has none"))
    }

    unsafe fn release_host_page(&self, _page: u64, _size: u64) -> DeviceResult<()> {
        Ok(())
    }
}

fn backend<D: VirtualMemory>() {
    let _: fn(&D) -> Option<&dyn HostPages> = D::host_pages;
    let _: fn(&Pages) -> Option<u64> = Pages::host_memory_left;
    let _: fn(&Pages) -> DeviceResult<Option<u64>> = Pages::device_memory_left;
    field!(Usage, host_page_bytes: u64);
}

fn on_mock() {
    let _: fn(mock::Builder, u64) -> mock::Builder = mock::Builder::host_capacity;
    let _: fn(mock::Builder, bool) -> mock::Builder = mock::Builder::host_pages;
    let _: fn(mock::Builder, bool) -> mock::Builder = mock::Builder::peer_access;
    implements!(mock::Device: HostPages);
}

fn on_cuda<'a, T: 'a, U: Pod, R: RangeBounds<usize>>() {
    use cuda::{View, ViewMut};
    let _: fn(&cuda::Stream, usize) -> Result<cuda::Buffer<U>> = cuda::Stream::growable::<U>;
    let _: fn(&cuda::Stream, &Tag) -> Result<cuda::Stream> = cuda::Stream::tagged;
    let _: fn(View<'a, T>) -> Option<View<'a, U>> = View::cast::<U>;
    let _: fn(ViewMut<'a, T>) -> Option<ViewMut<'a, U>> = ViewMut::cast::<U>;
    let _: fn(ViewMut<'a, T>, usize) -> Option<(ViewMut<'a, T>, ViewMut<'a, T>)> =
        ViewMut::split_at;
    let _: for<'s> fn(&'s mut ViewMut<'a, T>, R) -> Option<ViewMut<'s, T>> = ViewMut::view_mut;
    let _: for<'s> fn(&'s View<'a, T>) -> &'s BufferView<'a, T> = |view| view;
    let _: for<'s> fn(&'s mut ViewMut<'a, T>) -> &'s mut BufferViewMut<'a, T> = |view| view;
}
