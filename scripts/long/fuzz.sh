#!/usr/bin/env bash
# Runs each fuzz target for $FUZZ_SECONDS. It needs cargo-fuzz.
exec "$(dirname "$0")/../fuzz.sh" "${FUZZ_SECONDS:-300}"
