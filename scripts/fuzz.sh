#!/usr/bin/env bash
# Runs fuzz targets from the inputs in fuzz/seeds: scripts/fuzz.sh SECONDS [TARGET...]
#
# It needs cargo-fuzz. Without a sanitizer that works on stable, and the targets check themselves.
set -euo pipefail
cd "$(dirname "$0")/.."
# To libFuzzer, 0 seconds means for ever.
[[ ${1:-} =~ ^[1-9][0-9]*$ ]] || { echo "usage: scripts/fuzz.sh SECONDS [TARGET...]" >&2 && exit 2; }
# An assignment, so that the script stops if cargo-fuzz is missing.
targets=${*:2}
[ -n "$targets" ] || targets=$(cargo fuzz list)

for target in $targets; do
    mkdir -p "fuzz/corpus/$target" "fuzz/seeds/$target"
    echo "$target"
    cargo fuzz run --sanitizer none --codegen-units 16 "$target" "fuzz/corpus/$target" "fuzz/seeds/$target" -- \
        -max_total_time="$1" -max_len=1600 -len_control=0 -timeout=60 -verbosity=0 -print_final_stats=1
done
