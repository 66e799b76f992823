#!/usr/bin/env bash
# Runs the tests on the mock under ThreadSanitizer: scripts/long/tsan.sh [FILTER...]
#
# It rebuilds std, and so needs the component rust-src, or its `library` folder in $RUST_SOURCES.
set -euo pipefail
cd "$(dirname "$0")/../.."
export RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zsanitizer=thread CARGO_TARGET_DIR=target/tsan TSAN_OPTIONS=halt_on_error=1
# For std above all, which is far too slow under the sanitizer without it.
export CARGO_PROFILE_TEST_OPT_LEVEL=1
[ -z "${RUST_SOURCES:-}" ] || export __CARGO_TESTS_ONLY_SRC_ROOT=$RUST_SOURCES

# The random programs have one thread. The sanitizer cannot follow a fork.
cargo test -Zbuild-std --target "$(rustc --print host-tuple)" -p tightfit-conformance --test suite -- \
    --skip random_ --skip process:: "$@"
