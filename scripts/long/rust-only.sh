#!/usr/bin/env bash
# `cargo test` with nothing on the PATH but Rust, what it links with, and the shell and five of the
# core utilities, which the tests of `tightfit run` start as programs.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT

for tool in cargo rustc rustdoc cc as ld sh cat cp env printenv sleep; do
    ln -s "$(type -P "$tool")" "$tools/$tool"
done
PATH=$tools cargo test --locked "$@"
