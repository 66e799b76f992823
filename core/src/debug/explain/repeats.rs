//! Tells a job's steps from the layers of one pass.
//!
//! Both repeat, and both may keep blocks: a forward pass keeps activations in each layer just as a
//! leak keeps something in each step. So a repeat counts as a step only on evidence that it is one.

/// More allocations than a layer of an ordinary model makes, and than any layer does.
const LONG: (u64, u64) = (200, 5000);
/// More blocks than a layer works with at once, and so many that they may be a whole pass's.
const DEEP: (u64, u64) = (24, 8);
/// More layers than a model has.
const MANY: u64 = 256;
/// Fewer blocks than this are no model with layers.
const MODEL: u64 = 8;
/// A short repeat is a step only if it frees this many times what it keeps.
const TURNOVER: u64 = 5;

/// What a call stack says that the job was doing. Of a stack's frames, the greatest counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    /// There is no stack.
    #[default]
    Unknown,
    /// None of the below.
    Plain,
    /// A forward or a backward pass.
    Model,
    /// Work that is meant to keep what it makes: loading, an optimizer's state, a generation, the
    /// forward passes that fill a pipeline.
    Buildup,
}

impl Scope {
    /// Of a function of Python, by the words in its name.
    pub fn of(function: &str) -> Self {
        let of_word = |word| match word {
            "init" | "build" | "load" | "pretrained" | "quantize" | "generate" | "decode"
            | "prefill" | "kv" | "pipeline" | "pipelining" | "microbatches" => Self::Buildup,
            "forward" | "backward" | "layer" | "attention" => Self::Model,
            _ => Self::Plain,
        };
        match function {
            // How PyTorch calls a module, and moves one to a device.
            "_call_impl" => Self::Model,
            "_apply" => Self::Buildup,
            _ => function.split('_').map(of_word).max().unwrap_or(Self::Plain),
        }
    }
}

/// A stretch of a job in which memory rises and falls again and again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Repeats {
    /// How many times it falls.
    pub falls: u64,
    /// How many times it leaves something behind. For a level stretch, `falls`.
    pub rises: u64,
    /// How many allocations it has.
    pub allocations: u64,
    /// By how many blocks it falls, in all. 0 if that is not known.
    pub piled: u64,
    /// The bytes that it frees.
    pub freed: u64,
    /// The bytes that it leaves behind.
    pub kept: u64,
    /// The blocks that it leaves behind.
    pub kept_blocks: u64,
    /// Whether nearly all of them have one site, or one size.
    pub is_uniform: bool,
    /// How many blocks were live before it. Each layer has some weights among them.
    pub older: u64,
    /// How many of its repeats free such a block, as each layer of a backward pass does.
    pub unwinding: u64,
    /// Where most of it was allocated.
    pub scope: Scope,
    /// How many times it goes from plain code into the model.
    pub entries: u64,
}

impl Repeats {
    /// A step uses every weight, so it makes about as many allocations as there are of them.
    fn is_long(&self, count: u64) -> bool {
        self.allocations / count.max(1) >= self.older.clamp(LONG.0, LONG.1)
    }

    fn frees(&self, times: u64) -> bool {
        self.freed / times >= self.kept
    }

    /// A forward pass piles up half of its blocks, and the backward pass frees them.
    fn is_deep(&self) -> bool {
        let depth = self.piled / self.falls.max(1);
        let is_pass = self.scope == Scope::Plain || 2 * self.piled >= self.allocations;
        (depth >= DEEP.0 || (depth >= DEEP.1 && is_pass)) && self.piled >= 2 * self.kept_blocks
    }

    /// Whether each repeat is surely more than a layer, and gives back most of what it takes.
    pub fn are_surely_steps(&self) -> bool {
        let is_whole = self.is_deep()
            || (self.entries >= 3 && self.frees(TURNOVER))
            || (self.is_long(self.rises) && self.frees(1) && self.scope != Scope::Buildup);
        is_whole && 2 * self.unwinding <= self.rises
    }

    /// Whether they are too many to be the layers of one pass, or the tokens of one generation.
    fn are_too_many(&self) -> bool {
        let layers = if self.scope == Scope::Model { self.older.max(MANY) } else { self.older };
        // A cache gains a block in every layer, and a leak one in every pass over the layers.
        let is_seldom = self.falls >= 4 * self.rises;
        let is_more_than_a_cache = self.older < MODEL || self.piled >= 3 * self.falls;
        match self.kept {
            0 => self.falls > layers || self.scope == Scope::Plain,
            _ if !self.is_uniform || self.scope == Scope::Buildup => false,
            _ => {
                (is_seldom && self.falls > layers) || (is_more_than_a_cache && self.rises > layers)
            }
        }
    }

    /// Whether they are steps, by that or by weaker evidence.
    pub fn are_steps(&self) -> bool {
        // A loop that keeps each loss keeps each whole graph, and so gives back next to nothing.
        let is_whole_model = self.is_long(self.entries) || self.falls >= 10 * self.entries;
        self.are_surely_steps()
            || (self.entries >= 5 && is_whole_model)
            || (self.are_too_many() && self.frees(TURNOVER) && 2 * self.unwinding <= self.rises)
    }
}
