//! Says why memory ran out, or that nothing is wrong, and what holds the memory.
//!
//! The rules and their words are pure, and serve both a live runtime and the `tightfit` command.
//! The module is public for the command's sake only, and may change in any release.

mod groups;
mod growth;
mod live;
mod repeats;
mod survivors;
mod verdict;
mod words;

pub use groups::{Group, Groups};
pub use growth::{Floors, Growth, Pattern, is_still_rising};
pub use live::Explanation;
pub use repeats::{Repeats, Scope};
pub use verdict::{Evidence, Shortage, Verdict};
