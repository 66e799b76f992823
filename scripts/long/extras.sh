#!/usr/bin/env bash
# Rustdoc's warnings, and the one test on the mock that takes several GB.
set -euo pipefail
cd "$(dirname "$0")/../.."
RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps
cargo test --locked --test suite -- --ignored above_2_gib_round_trips_on_the_mock
