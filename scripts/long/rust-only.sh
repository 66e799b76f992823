#!/usr/bin/env bash
# `cargo test` with nothing on the PATH but Rust, what it links with, and the shell and four of the
# core utilities, which tests start as programs.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT

for tool in cargo rustc rustdoc cc as ld sh cat env printenv sleep; do
    ln -s "$(type -P "$tool")" "$tools/$tool"
done
PATH=$tools cargo test --locked "$@"
