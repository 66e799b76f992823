//! What stands behind addresses, and the driver calls that change it.
//!
//! Every page has one *home* address for as long as it exists. A *view* maps pages a second time, side
//! by side, so that free pages from several holes can serve one block.
//!
//! | File | Job |
//! |---|---|
//! | `table` | The page table: pages, views, and the queue of what goes back to the driver |
//! | `pages`, `views` | Its two indexes |
//! | `backup` | Where a sleeping tag's contents are |
//! | `mapper`, `remap`, `driver_pool` | The driver calls, and the count of what the driver has given |
//! | `regions` | The visitors that hear of every mapping |

mod backup;
mod driver_pool;
mod mapper;
mod pages;
pub(crate) mod regions;
mod remap;
mod table;
mod views;

pub(crate) use backup::Backup;
pub(crate) use driver_pool::StreamOrderedPool;
pub(crate) use mapper::{Mapper, Refusal, Release, Turn};
pub(crate) use pages::{Backing, Page, Pages, Residency};
pub(crate) use table::{Aliased, PageTable, Tier};
pub(crate) use views::{Hole, Views};
