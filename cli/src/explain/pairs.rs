//! Pairs the sites of two recordings, between which the source may have been edited.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::{HashMap, HashSet};

use crate::trace::{SiteId, Trace};

/// The first site of each line that allocates.
fn lines(trace: &Trace) -> BTreeSet<SiteId> {
    let used: HashSet<SiteId> = (0..trace.ops.len()).filter_map(|op| trace.site_of(op)).collect();
    used.into_iter().map(|site| trace.site(site).first).collect()
}

/// For each site of `after` that `before` has too, which that is.
pub fn of(before: &Trace, after: &Trace) -> HashMap<SiteId, SiteId> {
    let sides = [before, after].map(|trace| (trace, lines(trace)));
    let paths = sides.each_ref().map(|(trace, sites)| {
        sites.iter().map(|site| &*trace.site(*site).frame.file).collect::<HashSet<_>>()
    });
    // The lines of each function on either side, in order.
    let mut functions: BTreeMap<_, [BTreeMap<u64, SiteId>; 2]> = BTreeMap::new();
    for (side, (trace, sites)) in sides.iter().enumerate() {
        for &id in sites {
            let (site, frame) = (trace.site(id), &trace.site(id).frame);
            // The other run may have been in another folder.
            let is_shared = paths[1 - side].contains(&*frame.file);
            let file = if is_shared { frame.file.to_string() } else { site.file() };
            functions.entry((file, &frame.name)).or_default()[side].insert(frame.line, id);
        }
    }
    let mut pairs = HashMap::new();
    for [old, new] in functions.values() {
        // An edit above a function moves all its lines alike.
        let shifts: HashSet<u64> =
            old.keys().zip(new.keys()).map(|(a, b)| b.wrapping_sub(*a)).collect();
        if old.len() == new.len() && shifts.len() == 1 {
            pairs.extend(new.values().copied().zip(old.values().copied()));
        } else {
            pairs.extend(new.iter().filter_map(|(line, id)| Some((*id, *old.get(line)?))));
        }
    }
    pairs
}
