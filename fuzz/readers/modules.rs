// The command exports none of its modules, so each target compiles them in, and uses a part of them.
#[allow(dead_code, unused_imports)]
#[path = "../../cli/src/analysis/mod.rs"]
mod analysis;
#[allow(dead_code, unused_imports)]
#[path = "../../cli/src/pasted/mod.rs"]
mod pasted;
#[path = "mod.rs"]
mod readers;
#[allow(dead_code, unused_imports)]
#[path = "../../cli/src/trace/mod.rs"]
mod trace;
