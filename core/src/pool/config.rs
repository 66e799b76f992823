//! What the user chose, checked against the device, and the source of memory that follows from it.

use alloc::boxed::Box;
use alloc::format;

use crate::arena::{AllocatorKind, Direct, Paged, Regions, Retention, SizeClasses, Slack, Source};
use crate::base::addr::{ByteSize, MAX_CAPACITY, MAX_QUANTUM, QUANTUM, round_down};
use crate::base::error::{Error, OutOfMemory, Result};
use crate::device::{DeviceInfo, DeviceMemory};

type SpillHook = Box<dyn Fn(&OutOfMemory) -> bool + Send + Sync>;

#[derive(Default)]
pub(crate) struct Choices {
    pub kind: AllocatorKind,
    pub limit: Option<u64>,
    pub overflow: u64,
    pub slack: Option<Slack>,
    pub page_size: Option<u64>,
    pub virtual_memory: Option<bool>,
    pub alignment: Option<u64>,
    pub preallocate: u64,
    pub spill: Option<SpillHook>,
    #[cfg(feature = "std")]
    pub patience: core::time::Duration,
}

impl Choices {
    /// Changes the kind, and drops the choices that the new one has no use for.
    pub fn switch_to(&mut self, kind: AllocatorKind) {
        self.kind = kind;
        if kind != AllocatorKind::BestFit {
            (self.slack, self.page_size, self.virtual_memory) = (None, None, None);
            self.overflow = 0;
        }
        if kind == AllocatorKind::CudaMalloc {
            self.preallocate = 0;
        }
    }

    fn check_kind(&self) -> Result<()> {
        let kind = self.kind;
        let moves_pages =
            self.slack.is_some() || self.page_size.is_some() || self.virtual_memory == Some(true);
        let why = match kind {
            AllocatorKind::BestFit => return Ok(()),
            _ if moves_pages => {
                "neither merges blocks nor moves pages itself, so a slack, a page size and \
                 virtual memory do not apply"
            }
            AllocatorKind::CudaMalloc if self.preallocate > 0 => "keeps no pool to preallocate",
            _ => return Ok(()),
        };
        Err(Error::Unsupported(format!("the allocator {kind} {why}").into()))
    }
}

pub(crate) struct Config {
    pub choices: Choices,
    pub info: DeviceInfo,
    /// Every block's address and size is a multiple of this.
    pub quantum: u64,
    /// Whether memory comes in pages of a virtual range, rather than in regions.
    pub paged: bool,
    pub has_host_pages: bool,
    pub source: Box<dyn Source>,
}

fn refuse<T>(why: alloc::string::String) -> Result<T> {
    Err(Error::BadSetting(why.into()))
}

/// The most that may be reserved: the limit or the capacity, in whole granules.
pub(super) fn ceiling(info: &DeviceInfo, limit: Option<u64>) -> Result<u64> {
    let limit = limit.unwrap_or(u64::MAX);
    if limit < info.granularity {
        let (limit, granule) = (ByteSize(limit), ByteSize(info.granularity));
        return refuse(format!(
            "a limit of {limit} holds nothing: the device gives out memory in steps of {granule}"
        ));
    }
    Ok(round_down(limit.min(info.capacity).min(MAX_CAPACITY), info.granularity))
}

impl Config {
    pub fn new(device: &dyn DeviceMemory, mut choices: Choices) -> Result<Self> {
        let info = device.info();
        let (granule, step) = (info.granularity, info.region_step);
        if !granule.is_power_of_two() || !(QUANTUM..=MAX_CAPACITY).contains(&granule) {
            return refuse(format!(
                "the device's granularity is {granule}, but must be a power of two from {QUANTUM}"
            ));
        }
        if !step.is_power_of_two() || step > granule {
            return refuse(format!("the device's region step, {step}, must divide {granule}"));
        }
        if let Some(Slack::Percent(percent)) = choices.slack
            && !(percent.is_finite() && percent >= 0.0)
        {
            return refuse(format!("a slack of {percent}% is not a finite number from 0 up"));
        }
        let (quantum, most) = (choices.alignment.unwrap_or(QUANTUM), granule.min(MAX_QUANTUM));
        if !quantum.is_power_of_two() || quantum > most {
            return refuse(format!("an alignment of {quantum} is no power of two up to {most}"));
        }
        choices.check_kind()?;
        ceiling(&info, choices.limit)?;
        let room = choices.limit.unwrap_or(u64::MAX).min(info.capacity);
        if choices.preallocate > room {
            let (bytes, room) = (ByteSize(choices.preallocate), ByteSize(room));
            return refuse(format!("cannot preallocate {bytes}: only {room} may be reserved"));
        }
        let paged = choices.kind == AllocatorKind::BestFit
            && choices.virtual_memory != Some(false)
            && device.virtual_memory().is_some();
        let host_pages = device.virtual_memory().filter(|_| paged).and_then(|vm| vm.host_pages());
        let has_host_pages = host_pages.is_some();
        if choices.overflow > 0 && !has_host_pages {
            let why = match paged {
                true => "overflow needs host pages, which this device or driver does not have",
                false => "overflow needs the allocator best-fit, with virtual memory",
            };
            return Err(Error::Unsupported(why.into()));
        }
        if (1..granule).contains(&choices.overflow) {
            let (bytes, granule) = (ByteSize(choices.overflow), ByteSize(granule));
            return refuse(format!("an overflow of {bytes} holds nothing: a page has {granule}"));
        }
        if let Some(host) = host_pages.filter(|_| choices.overflow > 0) {
            // A driver may describe host pages and yet make none.
            let why = |error| format!("overflow needs host pages, but {error}");
            let page =
                host.create_host_page(granule).map_err(|e| Error::Unsupported(why(e).into()))?;
            // SAFETY: it is new, and mapped nowhere.
            unsafe { host.release_host_page(page, granule) }?;
        }
        choices.overflow = round_down(choices.overflow.min(MAX_CAPACITY), granule);
        let (quantum, slack) = (quantum.max(QUANTUM), choices.slack.unwrap_or_default());
        let page_size = choices.page_size.map(|size| size.min(MAX_CAPACITY));
        let direct = |step, retention| Box::new(Direct { step, retention });
        let source: Box<dyn Source> = match choices.kind {
            _ if paged => Box::new(Paged { granule, slack, page_size }),
            AllocatorKind::BestFit => Box::new(Regions { granule }),
            AllocatorKind::Region => Box::new(SizeClasses { granule }),
            AllocatorKind::CudaMalloc => direct(step, Retention::UntilIdle),
            AllocatorKind::CudaMallocAsync => direct(QUANTUM, Retention::None),
        };
        Ok(Self { choices, info, quantum, paged, has_host_pages, source })
    }

    pub fn kind(&self) -> AllocatorKind {
        self.choices.kind
    }

    pub fn granule(&self) -> u64 {
        self.info.granularity
    }
}
