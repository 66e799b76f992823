//! Names the shared library. The number stays for as long as old programs keep working with it.

fn main() {
    // A flag for shared libraries alone would also reach those that depend on this crate.
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        println!("cargo::rustc-link-arg=-Wl,-soname,libtightfit.so.0");
    }
}
