//! Turns an offset in a program or library into functions and lines, and tells whose they are.

use std::path::Path;
use std::time::UNIX_EPOCH;

use addr2line::Loader;
use addr2line::gimli::DW_LANG_Rust;
use cpp_demangle::DemangleOptions;
use hashbrown::HashMap;

use super::{Frame, Origin, parts, printable};

/// Of a name or a path. Templates make names of many kilobytes.
const KEPT_CHARS: usize = 400;

/// How the paths of the system's and CUDA's libraries start, and what those of packages contain.
const SYSTEM: &str = "/lib/ /lib64/ /usr/lib /usr/local/cuda /usr/local/nvidia";
const PACKAGES: &str = "-packages/ /lib-dynload/";
/// How the file names start of libraries that are nobody's own, wherever they lie.
const RUNTIME_FILES: &str = "libcuda. libcudart libtightfit";
const LIBRARY_FILES: &str = "libc. libstdc++ libffi libpython python3 libcublas libcudnn libcufft libcurand \
                             libcusolver libcusparse libnccl";
/// What the paths contain of sources that are compiled into other people's programs.
const HEADERS: &str = "/usr/include/ /usr/local/include/ /include/c++/ /include/thrust/ /include/cub/ \
                       /include/cuda/ /cccl/ /cuda_runtime.h -packages/ /rustc/ /.cargo/";
/// How the names of their functions start.
const NAMESPACES: &str =
    "std:: __gnu_cxx:: thrust:: cub:: cuda:: rmm:: c10:: at:: torch:: cudarc::";
const RUNTIME_FUNCTIONS: &str =
    "cuMem cudaMalloc libcudart_static __cudart cudart:: tightfit:: tightfit_ _start";

fn starts_with_any(text: &str, starts: &str) -> bool {
    starts.split(' ').any(|start| text.starts_with(start))
}

fn contains_any(text: &str, pieces: &str) -> bool {
    pieces.split(' ').any(|piece| text.contains(piece))
}

fn kept(text: &str) -> String {
    printable(text.char_indices().nth(KEPT_CHARS).map_or(text, |(end, _)| &text[..end]))
}

/// A program or a library. Its size and time tell whether the file is still the one that ran.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Library {
    pub path: String,
    pub bytes: u64,
    /// In nanoseconds since 1970.
    pub modified: u64,
}

/// What is known of a place in compiled code. What is not is empty, or 0.
#[derive(Clone, Debug, Default)]
pub struct Symbol {
    pub function: String,
    pub file: String,
    pub line: u64,
}

impl Library {
    /// As it is now. It has no bytes unless it is a plain file.
    pub fn at(path: &str) -> Self {
        let facts = Path::new(path).metadata().ok().filter(|facts| facts.is_file());
        let time = facts.as_ref().and_then(|f| f.modified().ok()?.duration_since(UNIX_EPOCH).ok());
        Self {
            path: path.into(),
            bytes: facts.map_or(0, |facts| facts.len()),
            modified: time.map_or(0, |time| time.as_nanos() as u64),
        }
    }

    pub fn name(&self) -> &str {
        parts(&self.path).next_back().unwrap_or_default()
    }

    fn origin(&self, symbol: &Symbol) -> Origin {
        let function = symbol.function.trim_start_matches('<');
        let is_installed = starts_with_any(&self.path, SYSTEM)
            || contains_any(&self.path, PACKAGES)
            || starts_with_any(self.name(), LIBRARY_FILES);
        match () {
            () if starts_with_any(self.name(), RUNTIME_FILES) => Origin::Runtime,
            () if starts_with_any(function, RUNTIME_FUNCTIONS) => Origin::Runtime,
            () if is_installed || starts_with_any(function, NAMESPACES) => Origin::Native,
            () if contains_any(&symbol.file, HEADERS) => Origin::Native,
            () if symbol.line == 0 => Origin::Program,
            () => Origin::Own,
        }
    }

    pub fn frame(&self, offset: u64, symbol: &Symbol) -> Frame {
        let file = match symbol.line {
            0 => format!("{}+{offset:#x}", kept(self.name())).into(),
            _ => symbol.file.as_str().into(),
        };
        let frame = Frame::new(file, symbol.line, symbol.function.as_str().into());
        Frame { known_origin: Some(self.origin(symbol)), ..frame }
    }
}

/// Without parameters and a return type, which would hide whose function it is.
fn demangled(name: &str) -> String {
    let options = DemangleOptions::new().no_params().no_return_type();
    let cpp = || cpp_demangle::Symbol::new(name).ok()?.demangle_with_options(&options).ok();
    // A bare `f` would pass for the type `float`.
    let cpp = || name.starts_with("_Z").then(cpp)?;
    kept(&addr2line::demangle(name, DW_LANG_Rust).or_else(cpp).unwrap_or_else(|| name.into()))
}

/// Reads each library once, at its first use.
#[derive(Default)]
pub struct Symbols(HashMap<Library, Option<Loader>>);

impl Symbols {
    /// The functions at an offset, inlined ones first, and at least one. `None` if the library is
    /// gone, has changed or cannot be read.
    pub fn find(&mut self, library: &Library, offset: u64) -> Option<Vec<Symbol>> {
        let load = || {
            let is_same = library.bytes > 0 && Library::at(&library.path) == *library;
            is_same.then(|| Loader::new(&library.path).ok())?
        };
        let loader = self.0.entry(library.clone()).or_insert_with(load).as_ref()?;
        let (mut frames, mut symbols) = (loader.find_frames(offset).ok(), Vec::new());
        while let Some(frame) = frames.as_mut().and_then(|frames| frames.next().ok()?) {
            let name = frame.function.as_ref().and_then(|function| function.raw_name().ok());
            let place = frame.location.and_then(|place| place.file.zip(place.line));
            let (file, line) = place.unwrap_or_default();
            let function = demangled(&name.unwrap_or_default());
            symbols.push(Symbol { function, file: kept(file), line: line.into() });
        }
        // The symbol table has the outermost function also where the debug information does not.
        let mut outer = symbols.pop().unwrap_or_default();
        if outer.function.is_empty() {
            outer.function = demangled(loader.find_symbol(offset).unwrap_or_default());
        }
        symbols.push(outer);
        Some(symbols)
    }
}

#[cfg(test)]
mod tests {
    use super::Origin::*;
    use super::{Library, Symbol, demangled};

    #[test]
    fn compiled_code_is_the_users_unless_its_library_its_source_or_its_name_says_otherwise() {
        let cuda = "/usr/local/cuda/targets/x86_64-linux/include";
        for (path, function, file, origin) in [
            ("/usr/src/app/solver", "load", "/usr/src/app/thrust/solver.cu", Own),
            ("/home/u/libcustom.so", "cudaCheckedAlloc", "alloc.cu", Own),
            ("/home/u/solver", "load", "", Program),
            ("/home/u/solver", "libcudart_static_4d8b", "", Runtime),
            ("/home/u/solver", "cudaMalloc<float>", &format!("{cuda}/cuda_runtime.h"), Runtime),
            ("/home/u/solver", "allocate", &format!("{cuda}/cccl/thrust/mr/allocator.h"), Native),
            ("/home/u/solver", "thrust::detail::vector_base<int>::resize", "", Native),
            ("/home/u/solver", "resize", "/opt/gcc/include/c++/14/bits/vector.tcc", Native),
            ("/home/u/infer", "candle_core::zeros", "/home/u/.cargo/registry/src/a.rs", Native),
            ("/opt/env/lib/libcudart.so.13", "", "", Runtime),
            ("/opt/env/lib/python3.12/site-packages/cupy/memory.so", "f", "memory.cpp", Native),
            ("/usr/lib/x86_64-linux-gnu/libc.so.6", "__libc_start_main", "", Native),
        ] {
            let library = Library { path: path.into(), bytes: 1, modified: 1 };
            let line = u64::from(!file.is_empty());
            let symbol = Symbol { function: function.into(), file: file.into(), line };
            assert_eq!(library.origin(&symbol), origin, "{function} in {path}");
        }
    }

    #[test]
    fn names_are_demangled_and_lose_their_types() {
        assert_eq!(demangled("_ZN6thrust6mallocIfEEPT_m"), "thrust::malloc<float>");
        assert_eq!(demangled("_ZN5infer4load17h0123456789abcdefE"), "infer::load");
        assert_eq!(demangled("f"), "f");
    }
}
