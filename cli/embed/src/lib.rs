//! Puts the preloaded library into the `tightfit` command, as `cargo install` places nothing beside it.
//!
//! Cargo builds every crate type of a dependency, but on stable it tells only the compiler where they
//! are. A procedural macro runs inside the compiler, and can read its arguments. So nothing is built twice.

use std::path::{Path, PathBuf};

use proc_macro::TokenStream;

/// The compiler's, with those that a long command line has in a file.
fn arguments() -> impl Iterator<Item = String> {
    std::env::args_os().flat_map(|argument| {
        let argument = argument.to_string_lossy();
        let listed = argument.strip_prefix('@').and_then(|file| std::fs::read_to_string(file).ok());
        listed.as_deref().unwrap_or(&argument).lines().map(String::from).collect::<Vec<_>>()
    })
}

fn shared_library() -> Option<PathBuf> {
    let rlib = |argument: String| {
        let path = Path::new(argument.strip_prefix("tightfit_preload=")?);
        (path.extension()? == "rlib").then(|| path.with_extension("so"))
    };
    std::path::absolute(arguments().find_map(rlib)?).ok()
}

/// The bytes of the dependency `tightfit-preload` as a shared library. There are none if it is no
/// dependency, or if the crate is only being checked.
#[doc(hidden)]
#[proc_macro]
pub fn preloaded_library(_: TokenStream) -> TokenStream {
    let code = shared_library().map_or("b\"\"".into(), |path| format!("include_bytes!({path:?})"));
    code.parse().expect("it is an expression")
}
