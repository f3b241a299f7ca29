"""Compiles the CPU kernels: a hook for `pip install`, and a script for those who edit them."""

import importlib.util
import os
import shlex
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = Path(__file__).resolve().parent.parent / "jaxllm" / "kernels" / "cpu"
SOURCES = PACKAGE / "src"
LIBRARY = PACKAGE / "libjaxllm.so"

# Without -ffp-contract=off the compiler would fuse multiplies and adds wherever it liked.
FLAGS = ["-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86 = {"avx2": AVX2, "avx512": AVX512, "avx512vnni": [*AVX512, "-mavx512vnni"]}
ARM = {"neon": ["-march=armv8.2-a+dotprod"]}
INSTRUCTION_SETS = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}


def build(library: Path = LIBRARY) -> None:
    jaxlib = importlib.util.find_spec("jaxlib")
    assert jaxlib and jaxlib.origin
    headers = ["-isystem", str(Path(jaxlib.origin).parent / "include")]
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    extra = shlex.split(os.environ.get("CXXFLAGS", ""))
    link(compiler, SOURCES / "library.cc", headers, ["-shared", *extra], library)


def link(
    compiler: list[str], main: Path, main_flags: list[str], extra: list[str], output: Path
) -> None:
    """Builds `main` with the kernels for each instruction set of the compiler's target.

    `extra` flags come last in every command, so they override the others.
    """
    target = subprocess.check_output([*compiler, "-dumpmachine"], text=True).split("-")[0]
    # Plain code comes first: of several copies of an inline function, the linker keeps the first.
    units = [
        (main, ["-O2", *main_flags]),
        (SOURCES / "threads.cc", ["-O2"]),
        (SOURCES / "dispatch.cc", ["-O2"]),
        (SOURCES / "kernels.cc", ["-O2", "-DINSTRUCTION_SET=portable"]),
    ]
    for name, flags in INSTRUCTION_SETS.get(target, {}).items():
        units.append((SOURCES / "kernels.cc", ["-O3", f"-DINSTRUCTION_SET={name}", *flags]))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{folder}/{index}.o" for index in range(len(units))]
        commands = [
            [*compiler, *FLAGS, *flags, *extra, "-c", str(source), "-o", name]
            for (source, flags), name in zip(units, objects, strict=True)
        ]
        list(pool.map(subprocess.check_call, commands))
        subprocess.check_call([*compiler, *extra, "-pthread", *objects, "-o", output])


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        try:
            build()
        except (OSError, subprocess.CalledProcessError) as error:
            LIBRARY.unlink(missing_ok=True)
            self.app.display_warning(f"jaxllm will use its slower xla back end: {error}")
            return
        # The library is loaded with ctypes, so one wheel serves every Python version.
        system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{system}")
        build_data["artifacts"].append(f"jaxllm/kernels/cpu/{LIBRARY.name}")


if __name__ == "__main__":
    build()
