//! The `tightfit` command.

fn main() -> std::process::ExitCode {
    tightfit_cli::main(std::env::args_os()).into()
}
