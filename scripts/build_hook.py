"""Has `pip install` compile the C++, and carry on without it where there is no compiler."""

import runpy
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        kernels = runpy.run_path(str(Path(self.root, "scripts", "build_kernels.py")))
        libraries = kernels["LIBRARY"], kernels["LAUNCHER"]
        try:
            kernels["build"]()
        except (OSError, subprocess.CalledProcessError) as error:
            for library in libraries:
                library.unlink(missing_ok=True)
            self.app.display_warning(f"jaxllm will use its slower xla back end: {error}")
            return
        # The libraries are loaded with ctypes, so one wheel serves every Python version.
        system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{system}")
        build_data["artifacts"] += ["/".join(library.parts[-4:]) for library in libraries]
