//! Runs a program of heap operations beside a model that shares no logic with the heap: a sorted
//! list that is searched from end to end. A seeded test and a fuzz target supply the programs.

use alloc::vec::Vec;

use super::{ChunkId, Heap, ListId};
use crate::base::addr::{QUANTUM, Span};

const LISTS: u32 = 3;
const OPEN: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Piece {
    addr: u64,
    size: u64,
    /// List and stamp, unless taken.
    free: Option<(u32, u64)>,
    /// Which added span it is part of.
    origin: u64,
}

#[derive(Default)]
struct Model(Vec<Piece>);

impl Model {
    fn cut(&mut self, at: u64) {
        if let Some(i) = self.0.iter().position(|p| p.addr < at && at < p.addr + p.size) {
            let whole = self.0[i];
            self.0[i].size = at - whole.addr;
            self.0.insert(i + 1, Piece { addr: at, size: whole.addr + whole.size - at, ..whole });
        }
    }

    fn take(&mut self, span: Span) {
        self.cut(span.start);
        self.cut(span.end);
        let first = self.0.iter().position(|p| p.addr == span.start).expect("a cut was made");
        self.0[first] = Piece { size: span.len(), free: None, ..self.0[first] };
        self.0.retain(|p| p.addr <= span.start || p.addr >= span.end);
    }

    fn free(&mut self, addr: u64, list: u32, stamp: u64) {
        self.0.iter_mut().find(|p| p.addr == addr).expect("it exists").free = Some((list, stamp));
        self.0.dedup_by(|later, earlier| match (earlier.free, later.free) {
            (Some(a), Some(b)) if a.0 == b.0 && earlier.origin == later.origin => {
                earlier.size += later.size;
                earlier.free = Some(a.max(b));
                true
            }
            _ => false,
        });
    }

    /// Whether more chunks of one list are of one size than the heap keeps in address order.
    fn is_crowded(&self) -> bool {
        let kind = |p: &Piece| p.free.map(|(list, _)| (list, p.size));
        let mut kinds: Vec<_> = self.0.iter().filter_map(kind).collect();
        kinds.sort_unstable();
        kinds.chunk_by(PartialEq::eq).any(|equals| equals.len() > super::tree::TIES + 1)
    }

    /// The addresses that an allocation may return: one, unless ties may be out of order.
    fn best_fits(&self, list: u32, size: u64, exact_ties: bool) -> Vec<u64> {
        let fits = |p: &&Piece| p.size >= size && p.free.is_some_and(|(l, _)| l == list);
        let mut fitting: Vec<&Piece> = self.0.iter().filter(fits).collect();
        fitting.sort_by_key(|p| (p.size, p.addr));
        let is_open = |piece: &Piece| {
            let follows =
                |p: &&Piece| p.origin == piece.origin && p.addr == piece.addr + piece.size;
            self.0.iter().find(follows).and_then(|p| p.free).is_some_and(|(l, _)| l == OPEN)
        };
        let at_rank = |rank: usize| {
            let (fitting, ranked) = (&fitting, fitting.get(rank).or(fitting.first()).copied());
            let stands_in = move |p: &&Piece| {
                ranked.is_some_and(|r| r == *p || !exact_ties && r.size == p.size)
            };
            fitting.iter().copied().filter(stands_in)
        };
        let closed = at_rank(0).filter(|p| !is_open(p));
        closed.chain(at_rank(1).filter(|_| at_rank(0).any(is_open))).map(|p| p.addr).collect()
    }
}

/// Panics if the heap and the model ever disagree. Each four bytes are one operation.
pub fn run(program: &[u8]) {
    let (mut heap, mut model) = (Heap::<()>::new(), Model::default());
    for _ in 0..LISTS {
        heap.add_list();
    }
    let (mut top, mut exact_ties) = (QUANTUM, true);
    for op in program.chunks_exact(4).take(2000) {
        let (list, stamp) = (u32::from(op[1]) % LISTS, u64::from(op[2]));
        // A few tiny sizes that repeat, many that share a bin, and some beyond the last bin.
        let scale = [0, 0, 0, 200, 4096, 4096, 1 << 20, 1 << 38][usize::from(op[1] >> 5)];
        let size = QUANTUM * (scale + 1 + u64::from(op[3]) % (4 + scale));
        let pick = |taken: bool| {
            let ids: Vec<ChunkId> =
                heap.ids().filter(|&id| (heap[id].list == ListId::TAKEN) == taken).collect();
            ids.get(usize::from(op[3]) % ids.len().max(1)).copied()
        };
        match (op[0] % 16, pick(true), pick(false)) {
            (0, ..) => {
                let (addr, size) = (top, size * 64);
                let id = heap.add_span(Span::at(addr, size));
                heap.free(id, ListId(list), stamp);
                model.0.push(Piece { addr, size, free: Some((list, stamp)), origin: addr });
                top += size;
            }
            (1, _, Some(id)) => {
                model.free(heap[id].addr, list, stamp);
                heap.relist(id, ListId(list), stamp);
            }
            (2, _, Some(id)) => {
                let mut last = id;
                while heap[heap[last].next].list != ListId::TAKEN {
                    last = heap[last].next;
                }
                let (from, end) = (heap[id].addr, heap[last].span().end);
                let start = (from + stamp % 8 * QUANTUM).min(end - QUANTUM);
                let span = Span { start, end: end.min(start + size) };
                let taken = heap.take(id, span);
                assert_eq!((heap[taken].span(), heap[id].addr), (span, from));
                heap.register(taken, stamp, size, ());
                assert_eq!(heap[taken].word(), size);
                model.take(span);
            }
            (3..=7, Some(id), _) => {
                let addr = heap[id].addr;
                assert_eq!(
                    [false, true].map(|ok| heap.unregister(addr, |()| ok)),
                    [None, Some(id)]
                );
                if heap[id].is_whole_span() {
                    model.0.retain(|p| p.addr != addr);
                    heap.remove_span(id);
                } else {
                    model.free(addr, list, stamp);
                    heap.free(id, ListId(list), stamp);
                }
            }
            _ => {
                let allowed = model.best_fits(list, size, exact_ties);
                let chosen = heap.take_chosen(ListId(list), (size, size), ListId(OPEN)).map(|id| {
                    heap.register(id, stamp, size, ());
                    heap[id].addr
                });
                assert!(chosen.map_or(allowed.is_empty(), |addr| allowed.contains(&addr)));
                chosen.inspect(|&addr| model.take(Span::at(addr, size)));
            }
        }
        exact_ties &= !model.is_crowded();
        assert_eq!(heap.audit(), Ok(()));
        let describe = |id| {
            let chunk: &super::Chunk<()> = &heap[id];
            let free = (chunk.list != ListId::TAKEN).then_some((chunk.list.0, chunk.stamp));
            (chunk.addr, chunk.size, free)
        };
        let mut actual: Vec<_> = heap.ids().map(describe).collect();
        actual.sort_unstable();
        assert!(actual.into_iter().eq(model.0.iter().map(|p| (p.addr, p.size, p.free))));
        let is_listed = |p: &Piece| heap.find(p.addr).is_some_and(|id| heap[id].addr == p.addr);
        assert!(model.0.iter().all(|p| is_listed(p) == p.free.is_none()));
        assert_eq!(heap.registered().count(), model.0.iter().filter(|p| p.free.is_none()).count());
        let in_list = model.0.iter().filter(|p| p.free.is_some_and(|(own, _)| own == list));
        let largest = in_list.clone().map(|p| p.size).max().unwrap_or(0);
        let bin = |size| super::bins::bin_of(size);
        let mut bins: Vec<usize> = in_list.map(|p| bin(p.size)).collect();
        bins.sort_unstable_by(|a, b| b.cmp(a));
        assert!(heap.largest_first(ListId(list)).map(|id| bin(heap[id].size)).eq(bins));
        assert_eq!(
            (heap.largest(ListId(list)), heap.is_empty(ListId(list))),
            (largest, largest == 0)
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_programs_agree_with_the_model() {
        for seed in 0..200 {
            let mut program = [0; 3000];
            fastrand::Rng::with_seed(seed).fill(&mut program);
            run(&program);
        }
    }

    #[test]
    fn a_crowded_bin_stays_shallow() {
        let mut heap = Heap::<()>::new();
        let list = heap.add_list();
        // A hundred thousand sizes, all in the last bin.
        let hole = |i: u64| Span::at(i << 47, (1 << 46) + i * QUANTUM);
        let holes: Vec<ChunkId> = (1..=100_000).map(|i| heap.add_span(hole(i))).collect();
        holes.iter().for_each(|&id| heap.free(id, list, 0));
        fn height(heap: &Heap<()>, id: ChunkId) -> usize {
            id.get().map_or(0, |id| {
                1 + heap[id].children.map(|c| height(heap, c)).into_iter().fold(0, usize::max)
            })
        }
        // A random tree of this size is about 40 high.
        let tallest = holes.into_iter().map(|id| height(&heap, id)).max().unwrap();
        assert!((17..64).contains(&tallest), "{tallest}");
    }
}
