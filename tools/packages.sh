#!/bin/sh
# Usage: packages.sh check|install GROUP...
# `check` names the Debian packages that the groups lack; `install` says so and installs them.
set -eu

missing=""
need() { # PACKAGE, then a command that succeeds if it is there
    package=$1
    shift
    "$@" >/dev/null 2>&1 || missing="$missing $package"
}
need_library() { need "$1" pkg-config --exists "$2"; }
can_compile() { echo '#include <stdio.h>' | ${CC:-cc} -E -; }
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
            need build-essential can_compile
            need pkg-config command -v pkg-config
            need_library libyaml-dev yaml-0.1
            need_library libjansson-dev jansson
            need_library libssl-dev libcrypto
            need_library libpcre2-dev libpcre2-8
            need_library libutf8proc-dev libutf8proc
            need_library libcurl4-openssl-dev libcurl
            ;;
        test)
            need_library check check
            need libopenblas0 has_openblas
            need python3-jinja2 /usr/bin/python3 -c 'import jinja2'
            ;;
        python)
            need python3-venv python3 -c 'import ensurepip'
            need ca-certificates test -d /etc/ssl/certs
            ;;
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

mode=$1
shift
find_missing "$@"
[ -n "$missing" ] || exit 0

if [ "$mode" = check ] || ! command -v apt-get >/dev/null; then
    echo "These packages are missing (by their Debian and Ubuntu names):$missing" >&2
    [ "$mode" = install ] || echo "'make demo' and 'make test' install them for you." >&2
    exit 1
fi

sudo=""
[ "$(id -u)" = 0 ] || sudo=sudo
echo "Installing with ${sudo:+sudo }apt-get:$missing"
$sudo apt-get update -qq
# shellcheck disable=SC2086 # a list of words
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
