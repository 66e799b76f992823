//! Reads the imports of every source file of core and the backends, and fails if a top-level module
//! uses one that comes after it.

use std::fs;
use std::path::{Path, PathBuf};

const FOLDERS: [&str; 13] = [
    "base",
    "device",
    "heap",
    "order",
    "vm",
    "arena",
    "pool",
    "host",
    "debug",
    "handles",
    "transfer",
    "runtime",
    "framework",
];

const CUDA_MODULES: [&str; 15] = [
    "error",
    "stub",
    "library",
    "driver",
    "peers",
    "host_memory",
    "host_pages",
    "driver_stream",
    "pool",
    "device",
    "platform",
    "pointer",
    "buffer",
    "view",
    "stream",
];

const MOCK_MODULES: [&str; 15] = [
    "error", "clock", "accesses", "contents", "host", "space", "mem_pool", "kernel", "schedule",
    "capture", "machine", "driver", "stream", "pool", "device",
];

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// What follows each use of `word` in `code`.
fn after<'a>(word: &'a str, code: &'a str) -> impl Iterator<Item = &'a str> {
    let sides = code.match_indices(word).map(|(at, _)| (&code[..at], &code[at + word.len()..]));
    sides
        .filter(|(left, right)| !left.ends_with(is_in_word) && !right.starts_with(is_in_word))
        .map(|(_, right)| right)
}

/// The lines of a file that break the order. `path` starts below `src`.
///
/// The only way out of a module is `crate::` and another module's name. The root re-exports from all
/// of them, so any other way to it would hide what is used.
fn violations(order: &[&str], path: &Path, source: &str) -> Vec<String> {
    let rank = |module: &str| order.iter().position(|known| *known == module);
    let mut names: Vec<_> = path.iter().map(|name| name.to_str().unwrap()).collect();
    let Some(own) = rank(names[0].trim_end_matches(".rs")) else {
        return vec![format!("{} is in none of the listed modules", path.display())];
    };
    names.pop_if(|name| *name == "mod.rs");
    let is_allowed = |rest: &str| {
        let module = rest.strip_prefix("::").and_then(|rest| rest.split(|c| !is_in_word(c)).next());
        module.and_then(rank).is_some_and(|used| used <= own)
    };
    // The last line of each inline module that is open, as rustfmt indents it.
    let mut ends = Vec::new();
    let mut found = Vec::new();
    for (index, line) in source.lines().enumerate() {
        let code = line.split("//").next().unwrap().trim_end();
        if code.ends_with('{') && after("mod", code).next().is_some() {
            ends.push(" ".repeat(code.len() - code.trim_start().len()) + "}");
        }
        ends.pop_if(|end| end == code);
        let code = code.replace("pub(crate)", "").replace("pub(super)", "");
        let to_root = vec!["super"; names.len() + ends.len()].join("::");
        if !after("crate", &code).all(is_allowed)
            || after(&to_root, &code.replace('{', "")).next().is_some()
        {
            found.push(format!("{}:{}: {}", path.display(), index + 1, line.trim()));
        }
    }
    found
}

fn files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

#[track_caller]
fn assert_imports_follow(package: &str, order: &[&str]) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(package).join("src");
    let mut sources = files(root.clone());
    sources.retain(|file| file.extension() == Some("rs".as_ref()) && *file != root.join("lib.rs"));
    assert!(sources.len() >= order.len());
    let check = |file: &PathBuf| {
        violations(order, file.strip_prefix(&root).unwrap(), &fs::read_to_string(file).unwrap())
    };
    let found: Vec<_> = sources.iter().flat_map(check).collect();
    assert!(found.is_empty(), "the order is {order:?}, but:\n{}", found.join("\n"));
}

#[test]
fn each_module_imports_only_from_those_before_it() {
    assert_imports_follow("core", &FOLDERS);
    assert_imports_follow("backend-cuda", &CUDA_MODULES);
    assert_imports_follow("backend-mock", &MOCK_MODULES);
}

#[test]
fn every_way_upward_is_caught() {
    for (path, source, count) in [
        ("pool/a.rs", "use crate::heap::Heap;\npub(crate) use crate::pool::b;", 0),
        ("pool/a.rs", "/// See [`Runtime`](crate::Runtime).\nuse super::b;", 0),
        ("pool/mod.rs", "mod tests {\n    use super::*;\n}", 0),
        ("pool/a.rs", "use crate::host::HostPool;", 1),
        ("pool/a.rs", "let _ = (crate::base::f(), crate::debug::f());", 1),
        ("pool/a.rs", "use crate::Runtime;", 1),
        ("pool/a.rs", "use crate::{base::a, host::b};", 1),
        ("pool/a.rs", "use crate as root;", 1),
        ("pool/a.rs", "use super::super::host;", 1),
        ("pool/a.rs", "use super::{super::host, b};", 1),
        ("pool/mod.rs", "mod tests {\n}\nuse super::host;", 1),
        ("pool.rs", "use crate::heap::Heap;\nmod tests {\n    use super::*;\n}", 0),
        ("pool.rs", "use crate::host::HostPool;\nuse super::Runtime;", 2),
        ("other/a.rs", "", 1),
        ("loose.rs", "", 1),
    ] {
        assert_eq!(violations(&FOLDERS, Path::new(path), source).len(), count, "{path}: {source}");
    }
}
