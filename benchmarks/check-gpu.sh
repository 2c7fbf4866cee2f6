#!/bin/sh
# Test the GPU code on this machine's card, then time it and print a table. Needs no network.
# Arguments go to the benchmark. With --smoke it is tiny and interpreted, and needs no card.
set -eu
cd "$(dirname "$0")/.."
python="${PYTHON:-python}"

case " $* " in
*" --smoke "*) ;;
# Without a card every cuda test would skip, which must not look like a pass.
*) "$python" -c '
import sys
from lastseen_core.errors import LastseenError
from lastseen_core.index import choose
try:
    choose("cuda")
except LastseenError as error:
    sys.exit(str(error))' ;;
esac

"$python" -m pytest -q -m cuda
"$python" -m benchmarks.gpu "$@"
