#!/usr/bin/env bash
# Builds libtightfit, and installs it with its headers and its pkg-config file.
#
#   capi/install.sh PREFIX           such as /usr/local or ~/.local. $DESTDIR is put before it
#   capi/install.sh PREFIX FOLDER    installs the libraries that cargo has built in FOLDER
set -euo pipefail
[[ $# = [12] && $1 != -* ]] || { sed -n '2,5s/^# \?//p' "$0" >&2 && exit 2; }
here=$(dirname "$(realpath "$0")")
prefix=$(realpath --canonicalize-missing --no-symlinks "$1")
into=${DESTDIR:-}$prefix

built=${2:-}
if [ -z "$built" ]; then
    scratch=${CARGO_TARGET_DIR:-$here/../target}
    cargo rustc --manifest-path "$here/Cargo.toml" --target-dir "$scratch" --locked --release --lib \
        --crate-type cdylib,staticlib
    built=$scratch/release
fi
version=$(sed -n 's/^#define TIGHTFIT_VERSION_[A-Z]* //p' "$here/include/tightfit.h" | paste -sd.)

install -D -m 644 -t "$into/include" "$here"/include/*
install -D -m 644 "$built/libtightfit_capi.a" "$into/lib/libtightfit.a"
install -m 755 "$built/libtightfit_capi.so" "$into/lib/libtightfit.so.0"
ln -sf libtightfit.so.0 "$into/lib/libtightfit.so"
install -D -m 644 /dev/stdin "$into/lib/pkgconfig/tightfit.pc" <<END
prefix=${prefix// /\\ }

Name: tightfit
Description: A tight, stream-ordered GPU memory allocator
Version: $version
Cflags: -I\${prefix}/include
Libs: -L\${prefix}/lib -ltightfit
Libs.private: -ldl -lm -lpthread
END
echo "installed libtightfit $version in $into"
