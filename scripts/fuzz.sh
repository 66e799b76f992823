#!/usr/bin/env bash
# Runs fuzz targets from the inputs in fuzz/seeds: scripts/fuzz.sh SECONDS [TARGET...]
# They run side by side, one to a core. `scripts/fuzz.sh build` only builds them.
#
# It needs cargo-fuzz. Without a sanitizer that works on stable, and the targets check themselves.
set -euo pipefail
cd "$(dirname "$0")/.."
build_flags=(--sanitizer none --codegen-units 16)
[ "${1:-}" != build ] || exec cargo fuzz build "${build_flags[@]}"
# To libFuzzer, 0 seconds means for ever.
[[ ${1:-} =~ ^[1-9][0-9]*$ ]] || { echo "usage: scripts/fuzz.sh SECONDS [TARGET...]" >&2 && exit 2; }
# An assignment, so that the script stops if cargo-fuzz is missing.
targets=${*:2}
[ -n "$targets" ] || targets=$(cargo fuzz list)

# Prints a target's output in one piece. Its arguments are the seconds, the build's flags and the target.
run() {
    local target=${*: -1} output status=0
    mkdir -p "fuzz/corpus/$target" "fuzz/seeds/$target"
    output=$(cargo fuzz run "${@:2}" "fuzz/corpus/$target" "fuzz/seeds/$target" -- \
        -max_total_time="$1" -max_len=1600 -len_control=0 -timeout=60 -verbosity=0 -print_final_stats=1 2>&1) ||
        status=1
    printf '%s\n%s\n' "$target" "$output"
    return $status
}
export -f run
xargs -n 1 -P "$(nproc)" bash -c 'run "$@"' run "$1" "${build_flags[@]}" <<<"$targets"
