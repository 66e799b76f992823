#!/usr/bin/env bash
# Tests the page of `tightfit explain --report` in Chromium: the one in $CHROMIUM, or else the one on
# PATH. As root on Debian it installs one if there is none. It builds the command, unless
# $TIGHTFIT_COMMAND names one.
set -euo pipefail
cd "$(dirname "$0")/.."
python=target/ci-tools/browser

if [ -z "${CHROMIUM:-}" ] && ! command -v chromium >/dev/null && [ "$(id -u)" = 0 ]; then
    apt-get update -qq
    apt-get install -y -qq --no-remove --no-install-recommends chromium fonts-dejavu-core >/dev/null
fi
[ -x "$python/bin/pypdfium2" ] || {
    python3 -m venv "$python"
    "$python/bin/pip" install --quiet playwright pytest pypdfium2
}
if [ -z "${TIGHTFIT_COMMAND:-}" ]; then
    cargo build --locked -p tightfit-cli
    export TIGHTFIT_COMMAND=${CARGO_TARGET_DIR:-$PWD/target}/debug/tightfit
fi
"$python/bin/python" -B -m pytest --quiet -p no:cacheprovider cli/tests/browser "$@"
