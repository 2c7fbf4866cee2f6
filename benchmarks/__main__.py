"""Reproduce the timings in docs/performance.md. It takes about an hour, on a machine with no other work."""

import subprocess
import sys

BENCHMARKS = [
    ["headline", "--chart", "docs/images/ingest.png"],
    ["step"],
    ["trainers"],
    ["scale"],
    ["checkpoint"],
    ["wide"],
    ["idle"],
    ["mapping"],
    ["freeze"],
    ["advise"],
    ["advise", "--sizes", "--check"],
]

for name, *arguments in BENCHMARKS:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)
