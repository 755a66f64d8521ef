#!/bin/sh
# Usage: packages.sh check|install|missing GROUP...
# `check` names the Debian packages that the groups lack; `install` says so and installs them.
# `missing` prints only their names, and succeeds.
#
# Usage: packages.sh unpack ARCHITECTURE FOLDER
# Unpacks another architecture's libraries into FOLDER, for a cross-build. It installs nothing.
set -eu

libraries="libyaml-dev:yaml-0.1 libjansson-dev:jansson libssl-dev:libcrypto libpcre2-dev:libpcre2-8
    libutf8proc-dev:libutf8proc libcurl4-openssl-dev:libcurl zlib1g-dev:zlib" # with pkg-config's names

missing=""
need() { # PACKAGE, then a command that succeeds if it is there
    package=$1
    shift
    "$@" >/dev/null 2>&1 || missing="$missing $package"
}
need_library() { need "$1" pkg-config --exists "$2"; }
has_header() { echo "#include <$1>" | ${CC:-cc} -E -; }
has_libcsv() { test -f "${PKG_CONFIG_SYSROOT_DIR:-}/usr/include/csv.h" || has_header csv.h; } # it has no .pc
has_openblas() { PATH=$PATH:/sbin ldconfig -p | grep libopenblas.so.0; }
has_sanitizers() { ls "$(clang -print-resource-dir)"/lib/*/libclang_rt.asan*.a; }
sanitizer_package() { # each release of clang has its own, and older ones need none
    apt-cache show libclang-rt-dev >/dev/null 2>&1 && echo libclang-rt-dev || echo clang
}

find_missing() {
    missing=""
    for group; do
        case $group in
        build)
            need build-essential has_header stdio.h
            need pkg-config command -v pkg-config
            for library in $libraries; do need_library "${library%:*}" "${library#*:}"; done
            need libcsv-dev has_libcsv
            ;;
        test)
            need_library check check
            need libopenblas0 has_openblas
            need python3-jinja2 /usr/bin/python3 -c 'import jinja2'
            ;;
        mpi)
            need_library libopenmpi-dev ompi-c
            need openmpi-bin command -v mpirun
            need iproute2 command -v ip
            ;;
        python)
            need python3-venv python3 -c 'import ensurepip'
            need ca-certificates test -d /etc/ssl/certs
            ;;
        extensions)
            need g++ command -v g++
            need python3-dev python3 -c 'import sysconfig as s; open(s.get_path("include") + "/Python.h")'
            ;;
        aarch64)
            need gcc-aarch64-linux-gnu command -v aarch64-linux-gnu-gcc
            need libc6-dev-arm64-cross test -f /usr/aarch64-linux-gnu/include/stdio.h
            need qemu-user command -v qemu-aarch64
            need pkg-config command -v pkg-config
            ;;
        slurm)
            for daemon in slurmctld slurmd; do need $daemon test -x /usr/sbin/$daemon; done
            need munge test -x /usr/sbin/munged
            need slurm-client command -v sbatch
            need procps command -v ps
            need python3-pytest /usr/bin/python3 -c 'import pytest'
            ;;
        namespaces) need iproute2 command -v ip ;;
        browser) need chromium command -v chromium ;;
        clang) need clang command -v clang ;;
        sanitizers) has_sanitizers >/dev/null 2>&1 || missing="$missing $(sanitizer_package)" ;;
        lint)
            for tool in clang-format clang-tidy shellcheck git; do
                need "$tool" command -v "$tool"
            done
            ;;
        *) echo "packages.sh: no group is called $group" >&2 && exit 2 ;;
        esac
    done
}

# apt gets lists and a status of its own, so it fetches all that the libraries depend on.
unpack() { # ARCHITECTURE FOLDER
    [ "$(cat "$2/unpacked" 2>/dev/null)" != "$libraries" ] || return 0
    echo "Unpacking the $1 libraries into $2"
    state=$(mktemp -d)
    trap 'rm -rf "$state"' EXIT
    mkdir -p "$2" "$state/lists/partial" "$state/archives/partial"
    : >"$state/status"
    foreign="apt-get -qq -o APT::Architecture=$1 -o APT::Architectures=$1 -o Dir::State=$state
        -o Dir::State::status=$state/status -o Dir::Cache=$state -o APT::Sandbox::User=$(id -un)"
    $foreign update
    # shellcheck disable=SC2046 # a list of words
    $foreign install -y --download-only --no-install-recommends libcsv-dev $(echo "$libraries" | sed 's/:[^ ]*//g')
    rm -f "$state"/archives/libc6-dev_* "$state"/archives/linux-libc-dev_* # the cross compiler has its own
    for archive in "$state"/archives/*.deb; do dpkg-deb -x "$archive" "$2"; done
    [ -e "$2/lib" ] || ln -s usr/lib "$2/lib"
    echo "$libraries" >"$2/unpacked"
}

mode=$1
shift
if [ "$mode" = unpack ]; then
    unpack "$@"
    exit
fi
find_missing "$@"
[ -n "$missing" ] || exit 0
if [ "$mode" = missing ]; then
    echo "${missing# }"
    exit
fi

if [ "$mode" = check ] || ! command -v apt-get >/dev/null; then
    echo "These packages are missing (by their Debian and Ubuntu names):$missing" >&2
    [ "$mode" = install ] || echo "'make demo' and 'make test' install them for you." >&2
    exit 1
fi

sudo=""
[ "$(id -u)" = 0 ] || sudo=sudo
echo "Installing with ${sudo:+sudo }apt-get:$missing"
$sudo apt-get update -qq
# SYSTEMD_OFFLINE keeps a package from starting its service.
# shellcheck disable=SC2086 # a list of words
$sudo env DEBIAN_FRONTEND=noninteractive SYSTEMD_OFFLINE=1 apt-get install -y -qq --no-install-recommends $missing
