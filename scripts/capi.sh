#!/usr/bin/env bash
# Installs libtightfit, and uses it as a program outside the checkout would.
#
#   scripts/capi.sh check [FOLDER]   on the mock: the example, shared and static, and tightfit.hpp under
#                                    RMM and Thrust. FOLDER has libraries that cargo has built already
#   scripts/capi.sh build            puts the library, its tests and RMM in $KIT (default target/gpu-kit)
#   scripts/capi.sh gpu              runs all that, and kernels, on a GPU. It needs nvcc and no Rust
#
# The first two need pip, and `check` needs g++ and pkg-config.
set -euo pipefail
cd "$(dirname "$0")/.."
kit=$(realpath --canonicalize-missing "${KIT:-target/gpu-kit}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
rmm=$kit/rmm
rmm_flags=(-std=c++20 -isystem "$rmm/librmm/include/rapids" -isystem "$rmm/librmm/include"
    -isystem "$rmm/rapids_logger/include" -L"$rmm/librmm/lib64" -L"$rmm/rapids_logger/lib64" -lrmm -lrapids_logger)
export LD_LIBRARY_PATH=$rmm/librmm/lib64:$rmm/rapids_logger/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

fetch() {
    [ -d "$1" ] || python3 -m pip install --quiet --no-deps --no-compile --target "$1" "${@:2}"
}

fetch_rmm() {
    fetch "$rmm" librmm-cu13==26.10.0 rapids-logger==0.3.0
}

# Runs the example, and checks its last line.
example() {
    "$1" | grep '^peak 20[0-9] MiB, released 20[0-9] MiB, reserved 0 MiB$'
}

check() {
    capi/install.sh "$scratch" "$@"
    export PKG_CONFIG_PATH=$scratch/lib/pkgconfig TIGHTFIT=backend=mock
    local cuda=$kit/cuda-runtime/nvidia/cu13 shared static
    read -ra shared < <(pkg-config --cflags --libs tightfit)
    read -ra static < <(pkg-config --cflags --libs --static tightfit | sed 's/-ltightfit/-l:libtightfit.a/')
    cc -std=c99 -Wall -Werror capi/examples/two_streams.c "${static[@]}" -o "$scratch/static"
    example "$scratch/static"
    LD_LIBRARY_PATH=$scratch/lib:$cuda/lib:$LD_LIBRARY_PATH
    cc -std=c99 -Wall -Werror capi/examples/two_streams.c "${shared[@]}" -o "$scratch/shared"
    example "$scratch/shared"

    fetch_rmm
    fetch "$kit/cuda-runtime" 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-crt==13.0.*'
    g++ -Wall -Werror -xc++ capi/tests/libraries.cu "${shared[@]}" "${rmm_flags[@]}" \
        -isystem "$cuda/include" -L"$cuda/lib" -l:libcudart.so.13 -o "$scratch/libraries"
    "$scratch/libraries"
}

build() {
    capi/install.sh "$kit/capi"
    # It is large, and `check` tests it.
    rm "$kit/capi/lib/libtightfit.a"
    strip "$kit/capi/lib/libtightfit.so.0"
    strip -o "$kit/capi/from_c" "$(cargo test --no-run -p tightfit-capi --test from_c --message-format=json |
        grep -o '"executable":"[^"]*"' | cut -d'"' -f4)"
    fetch_rmm
}

gpu() {
    local own=(-I"$kit/capi/include" -L"$kit/capi/lib" -l:libtightfit.so.0)
    LD_LIBRARY_PATH=$kit/capi/lib:$LD_LIBRARY_PATH
    cc -pthread capi/tests/cases.c "${own[@]}" -o "$scratch/cases"
    TIGHTFIT_C_CASES=$scratch/cases "$kit/capi/from_c" --ignored
    cc capi/examples/two_streams.c "${own[@]}" -o "$scratch/example"
    example "$scratch/example"
    nvcc -arch=native capi/tests/libraries.cu "${own[@]}" "${rmm_flags[@]/#-isystem/-I}" -o "$scratch/libraries"
    "$scratch/libraries"
}

case ${1:-check} in
    check | build | gpu) "${1:-check}" "${@:2}" ;;
    *) echo "unknown stage '$1': use check, build or gpu" >&2 && exit 2 ;;
esac
