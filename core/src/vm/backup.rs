//! The host pages that hold a tag's contents while it sleeps. They take ten times longer to make than
//! to fill, so they are kept for the next sleep.

use alloc::vec::Vec;

use super::{Page, Refusal, Release, Turn};
use crate::base::addr::{Span, round_up};
use crate::base::error::{DeviceError, DeviceErrorKind};

/// A page has this many granules at most.
const PAGE_GRANULES: u64 = 128;

/// Always true: its pages are mapped side by side from the start of its range.
#[derive(Default)]
pub(crate) struct Backup {
    range: Option<Span>,
    pages: Vec<Page>,
}

impl Backup {
    pub fn bytes(&self) -> u64 {
        self.range.zip(self.pages.last()).map_or(0, |(range, last)| last.home.end - range.start)
    }

    /// Makes it hold `bytes`, and returns their address. It will never be asked for more than `most`.
    pub fn grow(&mut self, turn: &Turn<'_>, bytes: u64, most: u64) -> Result<u64, Refusal> {
        let most = round_up(most, turn.granule());
        let range = *self.range.insert(self.range.map_or_else(|| turn.reserve(most, most), Ok)?);
        if bytes > range.len() {
            let why = "the device holds more than its capacity";
            return Err(DeviceError::new(DeviceErrorKind::Failed, why).into());
        }
        let more = Span { start: range.start + self.bytes(), end: range.start + bytes };
        if more.len() > 0 {
            // SAFETY: the addresses are in the range, and past its pages.
            self.pages.extend(unsafe { turn.map_backup(more, PAGE_GRANULES * turn.granule()) }?);
        }
        Ok(range.start)
    }

    pub(super) fn releases(self) -> impl Iterator<Item = Release> {
        let of_page = |page: Page| [Release::Mapping(page.home), Release::Page(page)];
        self.pages.into_iter().flat_map(of_page).chain(self.range.map(Release::Range))
    }
}
