//! The transfers of buffers, applied to whole values.

use core::panic::Location;

use super::{Array, DeviceArray, DeviceValue, HostArray, HostValue, Shaped, Value};
use crate::base::error::Result;
use crate::base::rejected::Rejected;
use crate::base::report::Caller;
use crate::handles::stream::Stream;
use crate::transfer::{HostMemory, Stores, Transfer, copy_on_host};

impl HostMemory for HostValue {
    fn is_busy(&self) -> bool {
        self.arrays().any(|array| array.bytes.is_busy())
    }
}

/// Shaped values. A destination must have the source's shape.
impl Stream {
    /// A value with the shape of `like`, that holds whatever its memory held before.
    #[track_caller]
    pub fn uninit_value(&self, like: &Value<impl Shaped>) -> Result<DeviceValue> {
        self.uninit_value_for(Location::caller(), like)
    }

    /// Like [`upload`](Self::upload).
    #[track_caller]
    pub fn upload_value<B: AsRef<[u8]>>(&self, from: &Value<Array<B>>) -> Result<DeviceValue> {
        let mut to = self.uninit_value(from)?;
        self.write_value(&mut to, from)?;
        Ok(to)
    }

    /// Like [`write`](Self::write).
    pub fn write_value<B: AsRef<[u8]>>(
        &self,
        to: &mut DeviceValue,
        from: &Value<Array<B>>,
    ) -> Result<()> {
        to.copy_each(from, |to, from| self.write(to.bytes_mut(), from.bytes()))
    }

    /// Like [`start_write`](Self::start_write).
    pub fn start_write_value(
        &self,
        to: &mut DeviceValue,
        from: HostValue,
    ) -> Result<Transfer<HostValue>, Rejected<HostValue>> {
        self.start(from, |from| self.queue_write_value(to, from))
    }

    /// Queues an upload, and keeps `from` as each array's [host copy](DeviceArray::host_copy). Until
    /// an array is written, reading it back does not involve the device.
    #[track_caller]
    pub fn upload_and_keep(&self, mut from: HostValue) -> Result<DeviceValue, Rejected<HostValue>> {
        let era = self.era();
        let queued = self
            .uninit_value(&from)
            .and_then(|mut to| self.queue_write_value(&mut to, &mut from).map(|()| to));
        let mut to = match queued {
            Ok(to) => to,
            Err(error) => return Err(self.reject(error, from)),
        };
        self.record();
        to.arrays_mut()
            .zip(from.into_arrays())
            .for_each(|(to, from)| to.kept = Some((from, era).into()));
        Ok(to)
    }

    /// Like [`start_download`](Self::start_download).
    pub fn start_download_value(&self, from: &DeviceValue) -> Result<Transfer<HostValue>> {
        self.queue_download_value(from).map(|to| self.in_flight(to))
    }

    /// Like [`start_read`](Self::start_read).
    pub fn start_read_value(
        &self,
        to: HostValue,
        from: &DeviceValue,
    ) -> Result<Transfer<HostValue>, Rejected<HostValue>> {
        self.start(to, |to| self.queue_read_value(to, from))
    }

    /// Like [`read`](Self::read).
    pub fn read_value<B: AsMut<[u8]>>(
        &self,
        to: &mut Value<Array<B>>,
        from: &DeviceValue,
    ) -> Result<()> {
        to.copy_each(from, |to, from| match from.host_copy() {
            Some(kept) => copy_on_host(to.bytes_mut(), kept.bytes(), Stores::Cached),
            None => self.read(to.bytes_mut(), from.bytes()),
        })
    }

    /// Like [`copy`](Self::copy), or [`copy_from_peer`](Self::copy_from_peer) for arrays of another
    /// runtime.
    pub fn copy_value(&self, to: &mut DeviceValue, from: &DeviceValue) -> Result<()> {
        to.copy_each(from, |to, from| match self.check_runtime(&from.bytes().stream().shared) {
            Ok(()) => self.copy(to.bytes_mut(), from.bytes()),
            Err(_) => self.copy_from_peer(to.bytes_mut(), from.bytes()),
        })
    }
}

/// As for `queue_write` and `queue_read`, the caller guards the host's side until the stream's fence.
impl Stream {
    pub(crate) fn uninit_value_for(
        &self,
        caller: Caller,
        like: &Value<impl Shaped>,
    ) -> Result<DeviceValue> {
        like.try_map(|array| DeviceArray::uninit_for(caller, self, array.shape().clone()))
    }

    /// The stream is not capturing.
    pub(crate) fn queue_upload_value(
        &self,
        caller: Caller,
        from: &mut HostValue,
    ) -> Result<DeviceValue> {
        match from {
            Value::Array(array) => DeviceArray::uploaded(caller, self, array).map(Value::Array),
            Value::Tuple(items) => {
                let items = items.iter_mut().map(|item| self.queue_upload_value(caller, item));
                items.collect::<Result<_>>().map(Value::Tuple)
            }
        }
    }

    pub(crate) fn host_value(&self, like: &Value<impl Shaped>) -> Result<HostValue> {
        let value = like.try_map(|a| HostArray::uninit(self.host_pool(), a.shape().clone()));
        self.shared.pool.observe(value)
    }

    pub(crate) fn queue_write_value(
        &self,
        to: &mut DeviceValue,
        from: &mut HostValue,
    ) -> Result<()> {
        to.accept(from)?;
        to.arrays_mut().zip(from.arrays_mut()).try_for_each(|(to, from)| {
            to.bytes_mut().as_view_mut().queue_write(self, &mut from.bytes)
        })
    }

    pub(crate) fn queue_download_value(&self, from: &DeviceValue) -> Result<HostValue> {
        let mut to = self.host_value(from)?;
        self.queue_read_value(&mut to, from).map(|()| to)
    }

    fn queue_read_value(&self, to: &mut HostValue, from: &DeviceValue) -> Result<()> {
        to.copy_each(from, |to, from| match from.host_copy() {
            Some(kept) => copy_on_host(to.bytes_mut(), kept.bytes(), Stores::Cached),
            None => from.bytes().as_view().queue_read(self, &mut to.bytes),
        })
    }
}
