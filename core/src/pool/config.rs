//! What the user chose, checked against the device, and the sizes that follow from it.

use alloc::boxed::Box;
use alloc::format;

use super::AllocatorKind;
use crate::base::addr::{ByteSize, MAX_CAPACITY, QUANTUM, mib, round_down, round_up};
use crate::base::error::{Error, OutOfMemory, Remedies, Result};
use crate::device::{DeviceInfo, DeviceMemory};

/// The driver charges by the page and not by the byte, while a page that is partly in use cannot
/// move. So pages grow with the pool, and the share of it that they pin stays small.
const PAGES_IN_POOL: u64 = 256;
/// As large as a page of PyTorch's expandable segments, so that a cold start costs no more.
const SMALL_PAGE: u64 = mib(20);
/// Larger pages would save little time, and cost memory to a job that fills its GPU.
const LARGE_PAGE: u64 = mib(64);
/// Under a small limit, pages shrink so that it holds at least this many.
const PAGES_IN_CEILING: u64 = 512;
/// The largest alignment that all blocks can have. A block keeps its padding in 16 bits.
const MAX_QUANTUM: u64 = 4096;

/// How far reserved memory may pass peak live memory before free pages move instead.
///
/// It is a goal and not a cap: the pool still grows when moving pages cannot serve a request.
/// Without virtual memory it has no effect.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Slack {
    /// This many bytes.
    Bytes(u64),
    /// This share of the peak: `2.0` is two percent.
    Percent(f64),
    /// Pages move only to stay under the limit.
    Unlimited,
}

/// Two percent.
impl Default for Slack {
    fn default() -> Self {
        Self::Percent(2.0)
    }
}

impl core::fmt::Display for Slack {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        match self {
            Self::Bytes(bytes) => ByteSize(*bytes).fmt(f),
            Self::Percent(percent) => write!(f, "{percent}%"),
            Self::Unlimited => f.write_str("unlimited"),
        }
    }
}

impl Slack {
    /// The most that may be reserved at this peak before pages move.
    pub(super) fn budget(self, peak: u64) -> u64 {
        peak.saturating_add(match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (peak as f64 * percent / 100.0) as u64,
            Self::Unlimited => u64::MAX,
        })
    }
}

type SpillHook = Box<dyn Fn(&OutOfMemory) -> bool + Send + Sync>;

#[derive(Default)]
pub(crate) struct Choices {
    pub kind: AllocatorKind,
    pub limit: Option<u64>,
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
    pub fn new(device: &dyn DeviceMemory, choices: Choices) -> Result<Self> {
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
        Ok(Self {
            quantum: quantum.max(QUANTUM),
            paged: choices.kind == AllocatorKind::BestFit
                && choices.virtual_memory != Some(false)
                && device.virtual_memory().is_some(),
            choices,
            info,
        })
    }

    /// The largest page for a growth that takes the pool to `reserved`.
    pub fn page_size(&self, reserved: u64, ceiling: u64) -> u64 {
        let scaled = (reserved / PAGES_IN_POOL).clamp(SMALL_PAGE, LARGE_PAGE);
        let size = self.choices.page_size.unwrap_or(scaled.min(ceiling / PAGES_IN_CEILING));
        round_up(size.clamp(1, MAX_CAPACITY), self.granule())
    }

    /// What the user could still change after a failure. `limit` is the ceiling in force.
    pub fn remedies(&self, device: &dyn DeviceMemory, oom: &OutOfMemory, limit: u64) -> Remedies {
        let is_best_fit = self.kind() == AllocatorKind::BestFit;
        let capacity = round_down(self.info.capacity.min(MAX_CAPACITY), self.granule());
        // A lower ceiling means that the device refused, unless it was the driver's pool at its limit.
        let is_at_limit = oom.ceiling >= limit || self.kind() == AllocatorKind::CudaMallocAsync;
        Remedies {
            best_fit: !is_best_fit,
            virtual_memory: is_best_fit && !self.paged && device.virtual_memory().is_some(),
            smaller_pages: self.paged && self.page_size(oom.ceiling, limit) > self.granule(),
            higher_limit: is_at_limit && limit < capacity && oom.requested <= capacity,
        }
    }

    /// What to ask of the pool for `bytes`. It rounds up only to its quantum by itself.
    pub fn order_for(&self, bytes: u64) -> u64 {
        match self.kind() {
            AllocatorKind::Region => super::kind::size_class(round_up(bytes, self.quantum)),
            AllocatorKind::CudaMalloc => round_up(bytes, self.info.region_step),
            _ => bytes,
        }
    }

    pub fn kind(&self) -> AllocatorKind {
        self.choices.kind
    }

    pub fn granule(&self) -> u64 {
        self.info.granularity
    }
}
