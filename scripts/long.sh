#!/usr/bin/env bash
# The checks that take too long for .ci/run. None needs a GPU.
#
#   scripts/long.sh              all of them
#   scripts/long.sh STAGE...     only these stages, in this order
#
# Each stage is the script of its name in scripts/long, which says what it needs.
set -euo pipefail
cd "$(dirname "$0")/.."
stages=(extras firmware rust-only install fuzz tsan plant)

[ $# -gt 0 ] || set -- "${stages[@]}"
for stage; do
    [[ " ${stages[*]} " = *" $stage "* ]] || { echo "unknown stage '$stage': use ${stages[*]}" >&2 && exit 2; }
done
for stage; do
    printf '\n==== %s (at %d s)\n' "$stage" "$SECONDS"
    "scripts/long/$stage.sh"
done
printf '\n==== done (at %d s)\n' "$SECONDS"
