#!/usr/bin/env bash
# Builds tests/firmware, runs it on QEMU's Cortex-M4, and compares its decoded defmt log with the
# expected one. It fetches defmt-print and, on Debian, QEMU into target/ci-tools if they are missing.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools=$PWD/target/ci-tools
export PATH=$PATH:$tools/bin:$tools/qemu/usr/bin CARGO_TARGET_DIR=target/firmware DEFMT_LOG=info

command -v defmt-print >/dev/null || cargo install --quiet --locked --debug defmt-print --root "$tools"
command -v qemu-system-arm >/dev/null || {
    # Unpacked and not installed, which could remove other versions of QEMU's tools.
    mkdir -p "$tools"/qemu/{lists,archives}/partial
    apt=(apt-get -qq -o "Dir::State::Lists=$tools/qemu/lists" -o "Dir::Cache=$tools/qemu" -o Debug::NoLocking=1)
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends qemu-system-arm
    for package in "$tools"/qemu/archives/*.deb; do dpkg -x "$package" "$tools/qemu"; done
}

manifest=(--locked --manifest-path tests/firmware/Cargo.toml)
scripts/bare-metal.sh build "${manifest[@]}"
elf=$CARGO_TARGET_DIR/thumbv7em-none-eabihf/debug/tightfit-firmware
libraries=("$tools"/qemu/{usr/,}lib/"$(uname -m)"-linux-gnu)
LD_LIBRARY_PATH=${libraries[0]}:${libraries[1]} timeout 60 qemu-system-arm -machine mps2-an386 -display none \
    -semihosting-config enable=on,target=native -kernel "$elf" |
    defmt-print -e "$elf" --log-format '{L} {s}' | diff tests/firmware/expected.txt -
echo "the firmware's log is as expected"
