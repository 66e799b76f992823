#!/usr/bin/env bash
# Installs what is committed as a newcomer would, outside the checkout, and uses it: the crate, the
# command, the C library and the Python package, each from a built package and from a git URL.
#
#   scripts/long/install.sh [PART...]    crate, command, c or python; by default all
#
# It needs git, g++, pkg-config, objdump and Python 3.10, which $PYTHON may name. The builds are
# unoptimized unless $OPTIMIZE is set.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
python=${PYTHON:-python3.10}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# With one profile, all the builds share their dependencies.
export CARGO_TARGET_DIR=$root/target/install CARGO_PROFILE_RELEASE_STRIP=true CARGO_TERM_QUIET=true
[ -n "${OPTIMIZE:-}" ] ||
    export CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16
export TIGHTFIT_CACHE=$scratch/cache PIP_DISABLE_PIP_VERSION_CHECK=1
unset TIGHTFIT PYTHONPATH

step() { printf '\n== %s (at %d s)\n' "$*" "$SECONDS"; }
fail() { echo "$*" >&2 && exit 1; }

# Runs a command, which must succeed and print the words.
says() {
    local said
    said=$("${@:2}" 2>&1) || fail "${*:2} failed: $said"
    [[ $said = *"$1"* ]] || fail "${*:2} did not say '$1': $said"
}

fetch() {
    git clone --quiet --bare "$root" tightfit.git
    url=file://$scratch/tightfit.git
    git clone --quiet "$url" clone
}

# Unpacks every crate's package. Under packaged/, they stand in for the registry's.
package() {
    cargo package --manifest-path clone/Cargo.toml --locked --no-verify --target-dir built \
        --workspace --exclude tightfit-stand-in
    mkdir -p packaged/.cargo
    local file name
    for file in built/package/*.crate; do
        name=$(basename "${file%-*}")
        mkdir "packaged/$name"
        tar --extract --touch --strip-components 1 --file "$file" --directory "packaged/$name"
        echo "patch.crates-io.$name.path = '$name'" >>packaged/.cargo/config.toml
    done
}

# A CUDA program, and the stand-in for the driver.
build_job() {
    cargo build --manifest-path clone/Cargo.toml --locked --release -p tightfit-stand-in
    install -D "$CARGO_TARGET_DIR/release/libtightfit_stand_in.so" driver/libcuda.so.1
    g++ -g -pthread clone/cli/tests/profile/programs/job.cpp driver/libcuda.so.1 -ldl -o job
}

# Takes a folder, and the options with which `cargo add` finds each of the two crates.
use_crate() (
    cargo new --vcs none --name newcomer "$1"
    cd "$1"
    cargo add "$2" tightfit --features cuda,mock
    cargo add "$3" tightfit-preload
    cp "$scratch/clone/scripts/long/newcomer.rs" src/main.rs
    says '[1.0, 2.0, 3.0]' cargo run --release
)

use_command() {
    rm -rf "$TIGHTFIT_CACHE" report.*
    says 'peak reserved' "$1" replay --device mock --passes 1 clone/traces/resnet50-fixed.csv.gz
    LD_LIBRARY_PATH=$scratch/driver says 'Never freed: 40 MiB' \
        "$1" run --limit 1GiB --report report.html -- ./job train
    says 'model::remember' cat report.html
}

# Takes the folder of its sources, and a prefix.
use_c() {
    local flags
    (cd "$1" && ./install.sh "$scratch/$2")
    read -ra flags < <(PKG_CONFIG_PATH=$2/lib/pkgconfig pkg-config --cflags --libs tightfit)
    cc "$1/examples/two_streams.c" "${flags[@]}" -o "$2/two_streams"
    LD_LIBRARY_PATH=$2/lib TIGHTFIT=backend=mock says 'reserved 0 MiB' "$2/two_streams"
}

# Takes a folder for the environment, and what pip installs.
use_python() {
    "$python" -m venv "$1"
    "$1/bin/pip" install --quiet --no-cache-dir "${@:2}"
    says 'TIGHTFIT_VERSION' cat "$1"/lib/*/site-packages/tightfit/csrc/tightfit.h
    TIGHTFIT=backend=mock says "'reserved': 0" "$1/bin/python" -c 'import tightfit; print(tightfit.stats())'
    use_command "$1/bin/tightfit"
}

# auditwheel cannot see the preloaded library, which is data until `run` writes it out.
check_tag() {
    local tag needed
    tag=$(grep -o 'manylinux_2_[0-9]*' <<<"$1") || fail "$1 has no manylinux tag"
    says "\"${tag}_" tools/bin/auditwheel show "$1"
    needed=$(objdump -p "$TIGHTFIT_CACHE"/libtightfit_preload-*.so | grep -oP 'GLIBC_2\.\K\d+' | sort -n | tail -1)
    [ "$needed" -le "${tag##*_}" ] || fail "the preloaded library needs glibc 2.$needed, and the tag is $tag"
    basename "$1"
}

install_crate() {
    step the crate, from its package
    use_crate packaged/newcomer --path=../tightfit --path=../tightfit-preload
    step the crate, from git
    use_crate newcomer --git="$url" --git="$url"
}

install_command() {
    step the command, from its package
    cargo install --root command-packaged --path packaged/tightfit-cli
    use_command command-packaged/bin/tightfit
    step the command, from git
    cargo install --root command-git --git "$url" tightfit-cli
    use_command command-git/bin/tightfit
}

install_c() {
    step the C library, from its package
    # Its lock file names the registry's crates.
    (cd packaged/tightfit-capi && cargo update tightfit)
    use_c packaged/tightfit-capi c-packaged
    step the C library, from git
    use_c clone/capi c-git
}

install_python() {
    says 'Python 3.10.' "$python" --version
    "$python" -m venv tools
    tools/bin/pip install --quiet auditwheel maturin
    step the wheel, without Rust
    tools/bin/maturin build --manifest-path clone/python/Cargo.toml --locked --release --out dist \
        --interpreter tools/bin/python --compatibility pypi --auditwheel check
    use_python python-wheel --only-binary :all: dist/*.whl numpy pytest pytest-timeout
    check_tag dist/*.whl
    python-wheel/bin/pytest --quiet clone/python/tests --ignore clone/python/tests/gpu
    step the Python package, from its sdist
    tools/bin/maturin sdist --manifest-path clone/python/Cargo.toml --out dist
    use_python python-sdist dist/*.tar.gz
    step the Python package, from git
    use_python python-git "git+$url#subdirectory=python"
}

[ $# -gt 0 ] || set -- crate command c python
for part; do
    declare -F "install_$part" >/dev/null || { echo "unknown part '$part': use crate, command, c or python" >&2 && exit 2; }
done
step the packages
fetch
package
build_job
for part; do "install_$part"; done
