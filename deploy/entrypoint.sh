#!/bin/sh
# Numba will not even read a cache that it cannot write, so it gets a copy of the kernels compiled into the image.
set -eu
mkdir -p "$NUMBA_CACHE_DIR" && cp -R "$(dirname "$0")/kernels/." "$NUMBA_CACHE_DIR" || {
    echo "lastseen: cannot write to $NUMBA_CACHE_DIR; mount a writable /tmp" >&2
    exit 1
}
exec lastseen "$@"
