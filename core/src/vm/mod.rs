//! What stands behind addresses, and the driver calls that change it.
//!
//! Every page has one *home* address for as long as it exists. A *view* maps pages a second time, side
//! by side, so that free pages from several holes can serve one block.
//!
//! | File | Job |
//! |---|---|
//! | `table` | The page table: pages, views, and the queue of what goes back to the driver |
//! | `pages`, `views` | Its two indexes |
//! | `mapper`, `driver_pool` | The driver calls, and the count of what the driver has given |
//! | `regions` | The visitors that hear of every mapping |

mod driver_pool;
mod mapper;
mod pages;
pub(crate) mod regions;
mod table;
mod views;

pub(crate) use driver_pool::StreamOrderedPool;
pub(crate) use mapper::{Mapper, Refusal, Release, Turn};
pub(crate) use pages::{Backing, Page, Pages};
pub(crate) use table::{PageTable, Tier};
pub(crate) use views::Hole;
