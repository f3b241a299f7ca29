"""Compiles the CPU kernels, and the launcher of the CUDA ones. Neither needs CUDA."""

import importlib.util
import os
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent / "jaxllm" / "kernels" / "cpu"
SOURCES = PACKAGE / "src"
LIBRARY = PACKAGE / "libjaxllm.so"
LAUNCHER = PACKAGE.parent / "cuda" / "liblauncher.so"
PLAIN = ("threads", "dispatch", "read_ahead", "read_probe")  # the same for every instruction set

# Without -ffp-contract=off the compiler would fuse multiplies and adds wherever it liked.
FLAGS = ["-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86 = {"avx2": AVX2, "avx512": AVX512, "avx512vnni": [*AVX512, "-mavx512vnni"]}
ARM = {"neon": ["-march=armv8.2-a+dotprod"], "i8mm": ["-march=armv8.2-a+dotprod+i8mm"]}
INSTRUCTION_SETS = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}


def build() -> None:
    jaxlib = importlib.util.find_spec("jaxlib")
    assert jaxlib and jaxlib.origin
    headers = ["-isystem", str(Path(jaxlib.origin).parent / "include")]
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    extra = shlex.split(os.environ.get("CXXFLAGS", ""))
    link(compiler, SOURCES / "library.cc", headers, ["-shared", *extra], LIBRARY)
    source = LAUNCHER.parent / "src" / "launcher.cc"
    flags = [*FLAGS, "-O1", *headers, "-shared", "-pthread", *extra]
    subprocess.check_call([*compiler, *flags, str(source), "-o", LAUNCHER])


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
        *((SOURCES / f"{name}.cc", ["-O2"]) for name in PLAIN),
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


if __name__ == "__main__":
    build()
