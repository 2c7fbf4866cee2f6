#!/bin/sh
# Get the named things if they are missing. The Makefile runs this with .venv/bin and .tools/bin on the PATH.
# What cannot be had is reported, and its tests skip. When CI is set it is an error.
set -u
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
mkdir -p "$tools/bin"

on_path() { command -v "$1" >/dev/null; }

is_present() {
    case $1 in
    torchrec | triton) python -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))" ;;
    abseil) echo '#include <absl/base/config.h>' | g++ -std=c++17 -E -x c++ - >/dev/null 2>&1 ;;
    *) on_path "$1" ;;
    esac
}

apt_as_root() {
    on_path apt-get && [ "$(id -u)" = 0 ] || return
    [ -n "${updated:-}" ] || { apt-get update -qq && updated=yes; }
}

from_apt() {
    apt_as_root && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$1" >/dev/null
}

# from_deb PACKAGE PROGRAM: unpack one program. This needs no root, and starts none of the package's services.
from_deb() {
    apt_as_root || on_path apt-get || return
    folder=$(mktemp -d)
    (cd "$folder" && apt-get download -qq "$1" && dpkg -x ./*.deb . && mv "usr/bin/$2" "$tools/bin") 2>/dev/null
    rm -rf "$folder"
    [ -x "$tools/bin/$2" ]
}

# from_conda PACKAGE PROGRAM...
from_conda() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) || return
    package=$1 && shift
    "$conda" create --yes --quiet --prefix "$tools/$package" --override-channels --channel conda-forge "$package" || return
    for program; do ln -sf "../$package/bin/$program" "$tools/bin/$program"; done
}

from_brew() { on_path brew && brew install --quiet "$@"; }

get() {
    case $1 in
    torchrec) # its own list of requirements asks for the CUDA build of FBGEMM
        pip install --quiet fbgemm-gpu-cpu==1.8.0 tensordict==0.16.2 torchmetrics==1.0.3 tqdm pyre-extensions &&
            pip install --quiet --no-deps torchrec==1.8.0 ;;
    triton) pip install --quiet triton==3.6.0 ;;
    redis-server) from_apt redis-server || from_conda redis-server redis-server redis-cli || from_brew redis ;;
    chromium) from_apt chromium || from_brew --cask chromium ;;
    docker-compose) from_conda docker-compose docker-compose || from_brew docker-compose ;;
    helm) from_conda kubernetes-helm helm || from_brew helm ;;
    promtool) from_deb promtool promtool || from_deb prometheus promtool || from_brew prometheus ;;
    g++) from_apt g++ ;;
    abseil) from_apt libabsl-dev || from_brew abseil ;;
    *) false ;;
    esac
}

status=0
for name; do
    is_present "$name" && continue
    echo "getting $name"
    get "$name" && continue
    echo "could not get $name with pip, apt (as root), conda or brew; install it to run what needs it" >&2
    [ -z "${CI:-}" ] || status=1
done
exit $status
