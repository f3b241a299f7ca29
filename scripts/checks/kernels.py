"""Builds the C++ kernels in several ways, and checks that every build gives the same bits.

    python -m scripts.checks.kernels [arm] [address] [thread]

`arm` needs aarch64-linux-gnu-g++ and qemu-aarch64. The other two are the sanitizers.
"""

import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import click

from scripts.build_kernels import SOURCES, link

# The compiler, its extra flags, and what runs its program. At -O3 the sanitizers compile slowly.
BUILDS = {
    "native": ("c++", "", ""),
    "arm": ("aarch64-linux-gnu-g++", "-static", "qemu-aarch64 -cpu max"),
    "address": ("c++", "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all", ""),
    "thread": ("c++", "-O1 -fsanitize=thread", "setarch --addr-no-randomize"),
}


def run(build: str) -> list[list[str]]:
    compiler, extra, runner = BUILDS[build]
    with tempfile.TemporaryDirectory() as folder:
        main, program = Path(__file__).with_name("kernel_digests.cc"), Path(folder) / "digests"
        link([compiler], main, ["-I", str(SOURCES)], extra.split(), program)
        output = subprocess.check_output([*runner.split(), program], text=True)
    return [line.split() for line in output.splitlines()]


@click.command(help=__doc__)
@click.argument("builds", nargs=-1, type=click.Choice(list(BUILDS)))
def main(builds: tuple[str, ...]) -> None:
    results: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for build in dict.fromkeys(("native", *(builds or BUILDS))):
        lines = run(build)
        for variant, case, digest in lines:
            results[case][digest].append(f"{build}/{variant}")
        print(f"{build}: {len(lines)} results from {', '.join(sorted({x[0] for x in lines}))}")
    if differing := [f"{case}: {dict(x)}" for case, x in results.items() if len(x) > 1]:
        sys.exit("\n".join(["These differ:", *differing]))
    print(f"All {len(results)} cases have the same bits in every build.")


if __name__ == "__main__":
    main()
