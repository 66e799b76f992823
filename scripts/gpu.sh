#!/usr/bin/env bash
# Runs every GPU test and benchmark.
#
#   scripts/gpu.sh                      build, and then every stage that needs a GPU
#   scripts/gpu.sh STAGE...             only these stages, in this order: they are listed at the end
#   scripts/gpu.sh STAGE -- OPTION...   `allocator`, `alone`, `growing`, `c10`, `overflow` and `run` take options
#
# The `build` stages need no GPU. They fill the folder $KIT (default target/gpu-kit), so they can run
# on another machine. `build` makes everything but the peers, with Rust, g++ and pip. `build-allocator`
# makes only what `allocator` and `alone` need, and `build-wheel` what `growing`, `c10`, `overflow` and
# `python` need. `build-capi` makes what `capi` needs.
# `build-run` makes what `run` needs, and `build-candle`, with nvcc, adds a candle model to that.
# `build-peers` needs g++ and what benches/peers/build.py lists. Without it, `allocator` builds them.
# `build-torch` needs g++ and pip, and makes with the wheel what `torch` needs. It downloads 6 GB once.
#
# The rest need a GPU with 80 GB to itself, and no Rust. `test` also needs cuBLAS, cc and
# compute-sanitizer, `allocator`, `growing` and `c10` g++, nvcc and PyTorch, `capi` nvcc, `transfers` JAX, and `python`
# and `overflow` what scripts/python.sh lists. `alone` is `allocator` without the peers, and needs nothing.
# `scaling` and `logs` need no GPU.
# `growable` needs NVRTC. `run` needs nvcc, compute-sanitizer, PyTorch, JAX, CuPy, numba and pip's cuDNN.
# `torch` drives the allocator through each version of PyTorch, and needs only pytest and its plugins.
# $REPEATS (default 3) is the runs behind each median of `python`.
#
# A benchmark's tables replace those in benches/results. `scripts/figures.py write` puts them in the manual.
set -euo pipefail
cd "$(dirname "$0")/.."
kit=${KIT:-target/gpu-kit}

# Builds with cargo, and copies each program that it made into a folder of the kit.
collect() {
    local folder=$kit/$1 wanted=.
    shift
    # Tests bring the programs that they run.
    [ "$1" != test ] || wanted='"test":true},"features"'
    rm -rf "$folder" && mkdir -p "$folder"
    cargo "$@" --message-format=json-render-diagnostics | grep "$wanted" |
        grep -o '"executable":"[^"]*"' | cut -d'"' -f4 |
        while read -r program; do strip "$program" -o "$folder/$(basename "$program")"; done
}

card() {
    nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
}

# Keeps the tables that come in, under this name.
record() {
    python3 scripts/figures.py record "$1" --hardware "${2:-$(card | sed 's/, /, driver /')}"
}

build-allocator() {
    collect allocator bench --no-run -p tightfit --bench allocator
}

# Prints the folders of the libraries that the peers load.
peers() {
    local rmm=()
    [[ ! -d $kit/rmm ]] || rmm=(--rmm "$kit/rmm")
    python3 benches/peers/build.py "$kit/peers" "${rmm[@]}"
}

build-peers() {
    peers >/dev/null
}

build-capi() {
    KIT=$kit scripts/capi.sh build
}

build-wheel() {
    scripts/python.sh build
}

build-torch() {
    python3 scripts/torch_versions.py build --kit "$kit"
}

# One build, so that the command and the examples share their crates. The tests make their C program.
build-run() {
    collect run/bin build --release -p tightfit-cli -p tightfit-preload --bins --examples
    collect run/tests test --no-run -p tightfit-cli --test run --test linked
    cargo test --quiet -p tightfit-cli --test run on_stand_in::only_a_look
    cp "${CARGO_TARGET_DIR:-target}/tmp/run/cases" "$kit/run/bin"
}

# For the GPU that $CUDA_COMPUTE_CAP names: 90 by default.
build-candle() {
    CUDA_COMPUTE_CAP=${CUDA_COMPUTE_CAP:-90} collect run/candle build --release \
        --manifest-path benches/run/candle/Cargo.toml --target-dir target/candle
}

build() {
    build-allocator
    collect bin build --release -p tightfit-cli
    collect tests test --no-run -p tightfit-conformance -p tightfit-cli --test suite --lib
    collect benches bench --no-run -p tightfit --bench growable --bench guards --bench scaling --bench transfers
    collect examples build --release -p tightfit --examples
    build-capi
    build-run
    build-wheel
    build-torch
}

test() {
    local status=0
    # One at a time, as some fill the GPU. With few hardware queues, a held stream would stall others.
    for program in "$kit"/tests/*; do
        CUDA_DEVICE_MAX_CONNECTIONS=32 "$program" --ignored --skip for_three_minutes --skip on_the_mock --test-threads 1 || status=1
    done
    "$kit/examples/pipeline" cuda
    return $status
}

soak() {
    "$kit"/tests/suite-* --ignored for_three_minutes --nocapture
}

# Queues and transfers, and the trace whose pages move most.
sanitize() {
    compute-sanitizer --error-exitcode 1 "$kit/examples/pipeline" cuda
    compute-sanitizer --error-exitcode 1 "$kit/bin/tightfit" replay traces/table-queries.csv.gz \
        --device cuda --verify --passes 1
}

verify() {
    local report
    for trace in traces/*.csv.gz; do
        for layers in "" "--guard --poison"; do
            # shellcheck disable=SC2086 # Two words, or none.
            report=$("$kit/bin/tightfit" replay "$trace" --device cuda --verify --passes 2 $layers)
            echo "$trace $layers: $(grep verified <<<"$report")"
        done
    done
}

# A copy of the program in $KIT/baseline is the build whose warm time is to be kept.
alone() {
    local baseline=()
    [[ ! -f $kit/baseline ]] || baseline=(--baseline "$kit/baseline")
    card
    "$kit"/allocator/allocator-* "${baseline[@]}" "$@" "${options[@]}"
}

allocator() {
    local libraries
    libraries=$(peers)
    LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} alone --peers "$kit/peers" | record allocator
}

# Runs one of python/benches with the kit's wheel.
with_wheel() (
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    python3 -m zipfile --extract "$kit"/python/*.whl "$scratch"
    PYTHONPATH=$scratch${PYTHONPATH:+:$PYTHONPATH} python3 "python/benches/$1.py" "${options[@]}" | record "$1"
)

growing() {
    with_wheel growing
}

c10() {
    with_wheel through_c10
}

overflow() {
    with_wheel overflow
}

capi() {
    card
    KIT=$kit scripts/capi.sh gpu
}

run() {
    python3 benches/run/check.py --kit "$kit/run" "${options[@]}" | record run
}

processor() {
    lscpu | sed -n 's/^Model name: *//p'
}

scaling() {
    "$kit"/benches/scaling-* | record scaling "The mock, on $(processor)"
}

logs() {
    python3 benches/explain.py --command "$kit/bin/tightfit" | record logs "$(processor)"
    python3 benches/explain.py --command "$kit/bin/tightfit" --worst | record logs "$(processor)"
}

transfers() {
    "$kit"/benches/transfers-* | record transfers
    python3 benches/device_put.py | record transfers
}

guards() {
    "$kit"/benches/guards-* | record guards
}

growable() {
    "$kit"/benches/growable-* | record growable
    "$kit/examples/batching" cuda | record batching
}

torch() {
    card
    python3 scripts/torch_versions.py run --kit "$kit" --gpu
}

python() {
    scripts/python.sh test
    scripts/python.sh bench | record python
}

everything=(build test capi run verify sanitize soak allocator growing scaling logs transfers guards growable torch c10 overflow python)
known=("${everything[@]}" build-allocator build-candle build-capi build-peers build-run build-torch build-wheel alone)
stages=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
    [[ " ${known[*]} " == *" $1 "* ]] || { echo "unknown stage '$1': use ${known[*]}" >&2 && exit 2; }
    stages+=("$1")
    shift
done
options=("${@:2}")
[ ${#stages[@]} -gt 0 ] || stages=("${everything[@]}")
for stage in "${stages[@]}"; do
    "$stage"
done
