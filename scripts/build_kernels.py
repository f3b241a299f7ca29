"""Compiles the CPU kernels: a hook for `pip install`, and a script for those who edit them."""

import importlib.util
import os
import platform
import shlex
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = Path(__file__).resolve().parent.parent / "jaxllm" / "kernels" / "cpu"
LIBRARY = PACKAGE / "libjaxllm.so"

# Without -ffp-contract=off the compiler would fuse multiplies and adds wherever it liked.
FLAGS = ["-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]


def build(library: Path = LIBRARY) -> None:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    extra = shlex.split(os.environ.get("CXXFLAGS", ""))
    jaxlib = importlib.util.find_spec("jaxlib")
    assert jaxlib and jaxlib.origin
    # Plain code comes first: of several copies of an inline function, the linker keeps the first.
    units = [
        ("library.cc", ["-O2", "-isystem", str(Path(jaxlib.origin).parent / "include")]),
        ("threads.cc", ["-O2"]),
        ("kernels.cc", ["-O2", "-DINSTRUCTION_SET=portable"]),
    ]
    if platform.machine().lower() in ("x86_64", "amd64"):
        units.append(("kernels.cc", ["-O3", "-DINSTRUCTION_SET=avx2", *AVX2]))
        units.append(("kernels.cc", ["-O3", "-DINSTRUCTION_SET=avx512", *AVX512]))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{folder}/{index}.o" for index in range(len(units))]
        commands = [
            [*compiler, *FLAGS, *flags, *extra, "-c", str(PACKAGE / "src" / source), "-o", output]
            for (source, flags), output in zip(units, objects, strict=True)
        ]
        list(pool.map(subprocess.check_call, commands))
        subprocess.check_call([*compiler, *extra, "-shared", "-pthread", *objects, "-o", library])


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
