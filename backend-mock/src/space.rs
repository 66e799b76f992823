//! The device's addresses and physical memory, and the rules of the calls that change them.
//!
//! Mappings never overlap, each has a live page behind it, and no more than the capacity is in use.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tightfit_core::backend::{HostSpan, Usage};

use crate::accesses::Accesses;
use crate::clock::Clock;
use crate::contents::Contents;
use crate::error::{CallError, CallResult, require};

/// Far from 0, and from the addresses of other mock devices.
const DEVICE_STRIDE: u64 = 1 << 52;

const BUS_OFFSET: u64 = 1 << 51;

/// The least that the contract promises for a region.
pub(crate) const MIN_ALIGNMENT: u64 = 256;

pub(crate) struct Page {
    size: u64,
    mappings: u32,
    pub is_on_host: bool,
    /// One for its creation, and one for each import.
    handles: u32,
    pub contents: Contents,
}

pub(crate) struct Mapping {
    pub size: u64,
    pub page: u64,
    pub is_region: bool,
    /// The device's count of calls when it was made.
    pub mapped_at: u64,
    /// The operations that went through these addresses.
    pub accesses: Accesses,
}

/// The sizes that a device is built with.
pub(crate) struct Geometry {
    pub capacity: u64,
    pub host_capacity: u64,
    pub granularity: u64,
    pub address_capacity: u64,
    /// A region takes a multiple of this from the addresses.
    pub region_alignment: u64,
}

pub(crate) struct Space {
    capacity: u64,
    host_capacity: u64,
    pub granularity: u64,
    address_capacity: u64,
    region_alignment: u64,
    pub usage: Usage,
    /// How long the accesses so far would have taken.
    pub picoseconds: u64,
    first_address: u64,
    next_address: u64,
    /// Freed addresses, by size. They come back first, as they do from a driver.
    spare_addresses: HashMap<u64, Vec<u64>>,
    ranges: BTreeMap<u64, u64>,
    pub mappings: BTreeMap<u64, Mapping>,
    next_page: u64,
    pub pages: BTreeMap<u64, Page>,
    /// Host regions by start: their length, and a count of the copies queued on them.
    pinned: BTreeMap<usize, (usize, Arc<()>)>,
}

/// What a region takes from the capacity: its neighbour must be aligned too.
fn cost(size: u64) -> u64 {
    size.checked_next_multiple_of(MIN_ALIGNMENT).unwrap_or(size)
}

fn check_room(size: u64, left: u64) -> CallResult<()> {
    let why = || format!("{size} bytes were asked for, and {left} are left");
    if size > left { Err(CallError::OutOfMemory(why())) } else { Ok(()) }
}

impl Space {
    /// `serial` tells this device from the process's others.
    pub fn new(serial: u64, geometry: Geometry) -> Self {
        let Geometry { capacity, host_capacity, granularity, address_capacity, region_alignment } =
            geometry;
        let first_address = (serial % 2048 + 1) * DEVICE_STRIDE;
        Self {
            capacity,
            host_capacity,
            picoseconds: 0,
            granularity,
            address_capacity,
            region_alignment,
            usage: Usage::default(),
            first_address,
            next_address: first_address,
            spare_addresses: HashMap::new(),
            ranges: BTreeMap::new(),
            mappings: BTreeMap::new(),
            next_page: 1,
            pages: BTreeMap::new(),
            pinned: BTreeMap::new(),
        }
    }

    fn check_size(&self, size: u64) -> CallResult<()> {
        require(size > 0 && size.is_multiple_of(self.granularity), || {
            format!(
                "{size} bytes is not a positive multiple of the granularity, {}",
                self.granularity
            )
        })
    }

    /// Whole granules are aligned to one, so freed addresses suit a region and a range alike.
    fn take_addresses(&mut self, size: u64) -> CallResult<u64> {
        if let Some(addr) = self.spare_addresses.get_mut(&size).and_then(Vec::pop) {
            return Ok(addr);
        }
        let is_whole = size.is_multiple_of(self.granularity);
        let addr = self.next_address.next_multiple_of(if is_whole { self.granularity } else { 1 });
        self.next_address =
            addr.checked_add(size).ok_or(CallError::OutOfMemory("no addresses are left".into()))?;
        Ok(addr)
    }

    /// A region is mapped up to its last byte and no further. As with a driver, the next one may start
    /// right there if the size is a multiple of the regions' alignment.
    pub fn allocate(&mut self, size: u64) -> CallResult<u64> {
        self.charge(cost(size))?;
        self.add_region(size).inspect_err(|_| self.usage.bytes -= cost(size))
    }

    pub fn release(&mut self, addr: u64, size: u64, host: &Clock) -> CallResult<()> {
        self.remove_region(addr, size, host).map(|()| self.usage.bytes -= cost(size))
    }

    pub fn device_left(&self) -> u64 {
        self.capacity - self.usage.bytes
    }

    pub fn host_left(&self) -> u64 {
        self.host_capacity - self.usage.host_page_bytes
    }

    /// Takes bytes from the capacity.
    pub fn charge(&mut self, size: u64) -> CallResult<()> {
        check_room(size, self.device_left())?;
        self.usage.bytes += size;
        self.usage.peak_bytes = self.usage.peak_bytes.max(self.usage.bytes);
        self.usage.acquisitions += 1;
        Ok(())
    }

    /// A region whose bytes the caller has charged.
    pub fn add_region(&mut self, size: u64) -> CallResult<u64> {
        require(size > 0, || "a region cannot be empty".into())?;
        let addr = self.take_addresses(size.next_multiple_of(self.region_alignment))?;
        let page = self.add_page(size, false);
        self.attach(addr, size, page, true);
        Ok(addr)
    }

    /// All uses of the region must be ordered before `clock`.
    pub fn remove_region(&mut self, addr: u64, size: u64, clock: &Clock) -> CallResult<()> {
        let page = self.detach(addr, size, true, clock)?;
        self.spare_addresses
            .entry(size.next_multiple_of(self.region_alignment))
            .or_default()
            .push(addr);
        self.pages.remove(&page);
        Ok(())
    }

    pub fn reserve(&mut self, size: u64) -> CallResult<u64> {
        self.check_size(size)?;
        let left = self.address_capacity - self.usage.address_bytes;
        if size > left {
            let why = format!("{size} bytes of addresses were asked for, and {left} are left");
            return Err(CallError::OutOfMemory(why));
        }
        let addr = self.take_addresses(size)?;
        self.ranges.insert(addr, size);
        self.usage.address_bytes += size;
        Ok(addr)
    }

    pub fn unreserve(&mut self, addr: u64, size: u64) -> CallResult<()> {
        require(self.ranges.get(&addr) == Some(&size), || format!("{addr:#x} is no whole range"))?;
        require(!self.overlaps(addr, size), || {
            format!("the range at {addr:#x} still has mappings")
        })?;
        self.ranges.remove(&addr);
        self.spare_addresses.entry(size).or_default().push(addr);
        self.usage.address_bytes -= size;
        Ok(())
    }

    pub fn create_page(&mut self, size: u64) -> CallResult<u64> {
        self.check_size(size)?;
        self.charge(size).map(|()| self.add_page(size, false))
    }

    pub fn create_host_page(&mut self, size: u64) -> CallResult<u64> {
        self.check_size(size)?;
        check_room(size, self.host_left())?;
        self.usage.host_page_bytes += size;
        self.usage.acquisitions += 1;
        Ok(self.add_page(size, true))
    }

    fn add_page(&mut self, size: u64, is_on_host: bool) -> u64 {
        self.next_page += 1;
        self.pages.insert(
            self.next_page,
            Page { size, is_on_host, mappings: 0, handles: 1, contents: Contents::new(size) },
        );
        self.next_page
    }

    pub fn release_page(&mut self, page: u64, size: u64, is_on_host: bool) -> CallResult<()> {
        require(self.whole_page(page, size)?.is_on_host == is_on_host, || {
            format!("page {page} is in the other kind of memory")
        })?;
        if self.whole_page(page, size)?.handles > 1 {
            self.pages.entry(page).and_modify(|page| page.handles -= 1);
            return Ok(());
        }
        require(self.whole_page(page, size)?.mappings == 0, || {
            format!("page {page} is still mapped")
        })?;
        self.pages.remove(&page);
        *if is_on_host { &mut self.usage.host_page_bytes } else { &mut self.usage.bytes } -= size;
        Ok(())
    }

    /// Tells a page from those of the process's other devices.
    pub fn name_of(&self, page: u64) -> CallResult<u64> {
        require(self.pages.contains_key(&page), || format!("{page} is no page"))?;
        Ok(self.first_address + page)
    }

    /// Another handle to the page of this name.
    pub fn retain_page(&mut self, name: u64, size: u64) -> CallResult<u64> {
        let page = name.wrapping_sub(self.first_address);
        self.whole_page(page, size)?;
        self.pages.entry(page).and_modify(|page| page.handles += 1);
        Ok(page)
    }

    pub fn map(&mut self, addr: u64, size: u64, page: u64) -> CallResult<()> {
        self.whole_page(page, size)?;
        require(addr.is_multiple_of(self.granularity), || format!("{addr:#x} is not aligned"))?;
        let range = self.ranges.range(..=addr).next_back();
        let is_reserved =
            range.is_some_and(|(start, len)| (addr - start).saturating_add(size) <= *len);
        require(is_reserved, || format!("{addr:#x} is not reserved"))?;
        require(!self.overlaps(addr, size), || format!("{addr:#x} is mapped already"))?;
        self.attach(addr, size, page, false);
        Ok(())
    }

    pub fn unmap(&mut self, addr: u64, size: u64, host: &Clock) -> CallResult<()> {
        self.detach(addr, size, false, host).map(drop)
    }

    /// Returns the bus address, which is not the processor's, so that a mix-up shows.
    pub fn pin(&mut self, start: usize, len: usize) -> CallResult<u64> {
        let before = self.pinned.range(..start + len).next_back();
        require(before.is_none_or(|(at, (len, _))| at + len <= start), || {
            format!("{start:#x} is pinned already")
        })?;
        self.pinned.insert(start, (len, Arc::new(())));
        self.usage.pinned_bytes += len as u64;
        self.usage.acquisitions += 1;
        Ok(start as u64 + BUS_OFFSET)
    }

    pub fn unpin(&mut self, start: usize, len: usize) -> CallResult<()> {
        match self.pinned.get(&start).filter(|(whole, _)| *whole == len) {
            None => {
                return Err(CallError::Invalid(format!("{start:#x} is no whole pinned region")));
            }
            Some((_, copies)) if Arc::strong_count(copies) > 1 => {
                return Err(CallError::Hazard(format!(
                    "a queued copy still uses {start:#x}: wait for it first"
                )));
            }
            Some(_) => self.pinned.remove(&start),
        };
        self.usage.pinned_bytes -= len as u64;
        Ok(())
    }

    /// The use count of the pinned region that holds the span, if one does.
    pub fn pinned_region(&self, span: HostSpan) -> CallResult<Option<Arc<()>>> {
        let start = span.start.addr().get();
        let region = self
            .pinned
            .range(..=start)
            .next_back()
            .filter(|(at, (len, _))| start + span.len <= *at + len);
        let is_right =
            span.bus.is_none_or(|bus| region.is_some() && bus == start as u64 + BUS_OFFSET);
        require(is_right, || format!("{start:#x} is not pinned at that bus address"))?;
        Ok(region.map(|(_, (_, copies))| copies.clone()))
    }

    fn whole_page(&self, page: u64, size: u64) -> CallResult<&Page> {
        let whole = self.pages.get(&page).filter(|found| found.size == size);
        whole.ok_or_else(|| CallError::Invalid(format!("{page} is no whole page of {size} bytes")))
    }

    fn overlaps(&self, addr: u64, size: u64) -> bool {
        self.mappings
            .range(..addr + size)
            .next_back()
            .is_some_and(|(start, m)| start + m.size > addr)
    }

    fn attach(&mut self, addr: u64, size: u64, page: u64, is_region: bool) {
        let (mapped_at, accesses) = (self.usage.calls, Accesses::default());
        self.pages.entry(page).and_modify(|page| page.mappings += 1);
        self.mappings.insert(addr, Mapping { size, page, is_region, mapped_at, accesses });
    }

    /// Work that has not run yet is caught later, when it finds the addresses gone or mapped anew.
    fn detach(&mut self, addr: u64, size: u64, is_region: bool, host: &Clock) -> CallResult<u64> {
        let kind = if is_region { "region" } else { "mapping" };
        let whole = self.mappings.get(&addr).filter(|m| m.size == size && m.is_region == is_region);
        let mapping = whole.ok_or_else(|| {
            CallError::Invalid(format!("{addr:#x} is no whole {kind} of {size} bytes"))
        })?;
        if let Some(user) = mapping.accesses.unordered(host) {
            return Err(CallError::Hazard(format!(
                "nothing has waited for {user}, which uses {addr:#x}: synchronize first"
            )));
        }
        let page = mapping.page;
        self.mappings.remove(&addr);
        self.pages.entry(page).and_modify(|page| page.mappings -= 1);
        Ok(page)
    }
}
