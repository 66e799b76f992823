//! One frame of a call stack: whose code it is, and what to call it.

use std::fmt;
use std::sync::Arc;

use super::printable;

/// Folders that hold installed packages, on any platform.
const PACKAGES: [&str; 4] = ["site-packages", "dist-packages", "lib-dynload", "__pypackages__"];
/// What follows `torch/` in a source tree of PyTorch, besides its private modules.
const TORCH: &str = "amp ao autograd backends compiler cuda distributed distributions export func \
                     functional.py fx jit library.py nested nn optim overrides.py profiler \
                     serialization.py sparse storage.py utils";
/// How the folders and files start that compilers write their Python to.
const GENERATED: [&str; 5] =
    ["torchinductor", "torch_compile_", ".triton", "__autograph_generated", "transformers_modules"];
/// What prompts and notebooks call the code that was typed into them.
const TYPED: [&str; 4] = ["<stdin", "<ipython-input", "<python-input", "<console"];

/// Whose code a file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    Own,
    /// An installed package other than PyTorch.
    Package,
    /// PyTorch, Python's own library, or what a compiler wrote.
    Machinery,
    /// Anything but Python, unless it is known to be one of the others.
    Native,
    /// Compiled code that is not installed, and has no lines.
    Program,
    /// What lies between a call of CUDA's and the pool.
    Runtime,
}

/// Either slash may separate folders, whichever platform reads the file.
pub fn parts(path: &str) -> impl DoubleEndedIterator<Item = &str> + Clone {
    path.split(['/', '\\']).filter(|part| !part.is_empty())
}

fn is_machinery(folder: &str, next: &str) -> bool {
    let is_torch = next.starts_with('_') || TORCH.split(' ').any(|module| module == next);
    // Wherever its cache is, Inductor files a long hash under that hash's second and third letter.
    let is_hashed = next.len() > 50 && next.starts_with('c') && next.get(1..3) == Some(folder);
    (folder == "torch" && is_torch)
        || is_hashed
        || GENERATED.iter().any(|start| folder.starts_with(start) || next.starts_with(start))
}

/// `lib/python3.12` on Unix. On Windows it is `Lib`, in the interpreter's or an environment's folder.
fn is_standard_library(path: &str) -> bool {
    let path = path.to_ascii_lowercase();
    let parts: Vec<&str> = parts(&path).collect();
    let is_home = |folder: &str| folder.contains("python") || folder.contains("conda");
    parts.windows(2).any(|pair| pair[0].starts_with("lib") && pair[1].starts_with("python3"))
        || (path.contains('\\')
            && parts.windows(3).any(|at| at[2] == "lib" && (at[0] == "envs" || is_home(at[1]))))
}

impl Origin {
    fn of(file: &str) -> Self {
        let is_package = |part: &str| PACKAGES.contains(&part) || part.ends_with(".egg");
        match () {
            () if TYPED.iter().any(|start| file.starts_with(start)) => Self::Own,
            () if file.starts_with('<') => Self::Machinery,
            () if ![".py", ".pyw", ".ipynb"].iter().any(|end| file.ends_with(end)) => Self::Native,
            () if parts(file).zip(parts(file).skip(1)).any(|(a, b)| is_machinery(a, b)) => {
                Self::Machinery
            }
            () if parts(file).any(is_package) => Self::Package,
            () if is_standard_library(file) => Self::Machinery,
            () => Self::Own,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub file: Arc<str>,
    pub line: u64,
    pub name: Arc<str>,
    /// For compiled code whose library is known. Without a line, its file is a library and an offset.
    pub known_origin: Option<Origin>,
}

impl Frame {
    /// An operator has no file.
    pub fn new(file: Arc<str>, line: u64, name: Arc<str>) -> Self {
        Self { file, line, name, known_origin: None }
    }

    /// A line of a stack that is only words.
    pub fn note(words: &str) -> Self {
        Self::new("".into(), 0, words.into())
    }

    pub fn origin(&self) -> Origin {
        self.known_origin.unwrap_or_else(|| Origin::of(&self.file))
    }

    /// Whether it is in the user's own code.
    pub fn is_own(&self) -> bool {
        self.origin() == Origin::Own
    }

    /// A native function's name, without its parameters and template arguments.
    pub fn function(&self) -> &str {
        let name = self.name.rsplit("(anonymous namespace)::").next().unwrap_or_default();
        let name = name.split(['(', '<']).next().unwrap_or_default();
        let name = name.rsplit(' ').next().unwrap_or_default();
        let name = name.trim_start_matches("torch::autograd::generated::");
        if name.is_empty() { &self.name } else { name }
    }

    /// The ATen operator that it dispatches, if any.
    pub fn operator(&self) -> Option<&str> {
        let rest = ["at::_ops::", "aten::"].iter().find_map(|start| self.name.strip_prefix(start));
        rest?.split([':', '(']).next()
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inside = ["-packages/", "-packages\\"].iter().find_map(|at| self.file.rsplit_once(at));
        match inside.map_or(&*self.file, |(_, file)| file) {
            "" | "??" => f.write_str(&printable(&self.name)),
            file if self.line == 0 && self.known_origin.is_some() => {
                f.write_str(printable(&format!("{file} {}", self.name)).trim_end())
            }
            file => write!(f, "{}:{} {}", printable(file), self.line, printable(&self.name)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Origin::{self, *};

    #[test]
    fn a_path_tells_whose_code_it_is_on_any_platform() {
        let hashed = format!("/scratch/cache/xy/cxy{}.py", "k".repeat(49));
        for (path, origin) in [
            ("train.py", Own),
            ("/home/u/torch/train.py", Own),
            ("/home/u/python/lib/model.py", Own),
            ("/tmp/ipykernel_71/2210.py", Own),
            ("<ipython-input-3-9f>", Own),
            (r"D:\work\lib\model.py", Own),
            ("/usr/lib/python3/dist-packages/timm/layers/mlp.py", Package),
            (r"C:\env\Lib\site-packages\peft\lora.py", Package),
            ("/opt/apex-0.1.egg/apex/amp.py", Package),
            ("/src/pytorch/torch/nn/functional.py", Machinery),
            ("torch/_tensor.py", Machinery),
            ("/opt/conda/lib/python3.11/contextlib.py", Machinery),
            (r"C:\Python312\Lib\threading.py", Machinery),
            (r"C:\miniforge\envs\ml\lib\runpy.py", Machinery),
            (r"C:\Temp\torchinductor_u\ab\cab.py", Machinery),
            (&hashed, Machinery),
            ("<eval_with_key>.12", Machinery),
            ("<frozen runpy>", Machinery),
            ("/build/Python/ceval.c", Native),
            ("", Native),
        ] {
            assert_eq!(Origin::of(path), origin, "{path}");
        }
    }
}
