# shellcheck shell=bash
# Helpers for the scripts beside this one. Each script installs what it needs and runs alone.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Tools and scratch files stay outside the checkout.
TOOLS=${MILLPOND_CI_TOOLS:-${TMPDIR:-/tmp}/millpond-ci}
mkdir -p "$TOOLS"
export PATH="$TOOLS/bin:$PATH:/usr/sbin"
# Each build is made once and never debugged, so these would only cost time.
export CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=0 RUST_BACKTRACE=0

# Two steps may run at once, but only one may install.
take_turn() {
    exec 9>"$TOOLS/install.lock"
    flock 9
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Installs the Debian packages that are missing.
apt_install() (
    local present
    take_turn
    present=$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed) || true
    ((present < $#)) || return 0
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq -o DPkg::Lock::Timeout=600 --no-install-recommends "$@" >/dev/null 9>&-
)

# Installs a conda-forge package in a folder of its name under $TOOLS, unless it is there.
conda_install() (
    take_turn
    compgen -G "$TOOLS/$1/conda-meta/$1-*.json" >/dev/null ||
        micromamba create -q -y -p "$TOOLS/$1" -c conda-forge "$1" >/dev/null 9>&-
)

# Runs cargo with the standard library's source at hand, for -Zbuild-std and other targets.
xcargo() {
    local source version
    source=$(rustc --print sysroot)/lib/rustlib/src/rust/library
    if [ ! -d "$source" ]; then
        version=$(rustc --version | cut -d' ' -f2)
        source=$TOOLS/rust-src-$version/lib/rustlib/src/rust/library
        (
            take_turn
            [ -d "$source" ] || micromamba create -q -y -p "$TOOLS/rust-src-$version" \
                -c conda-forge --no-deps "rust-src=$version" >/dev/null
        )
    fi
    __CARGO_TESTS_ONLY_SRC_ROOT=$source RUSTC_BOOTSTRAP=1 cargo "$@"
}
