"""Whether two mathematical answers are equal, by math-verify.

The library runs in a process of its own, `math_worker.py`, which starts when it is first needed.
So any thread may grade, a huge power can be stopped, and SymPy's state is the same in every run.
"""

import atexit
import functools
import importlib.util
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

from jaxllm.errors import JaxllmError
from jaxllm.evaluation.numerals import lone_number

MAX_LENGTH = 1000  # characters of an answer
MAX_SECONDS = 10.0  # of CPU time for one comparison, so that a busy machine changes no grade

_BASE = re.compile(r"\b[0-9A-F]*[0-9][0-9A-F]*}?_\{?\(?([0-9]+)")  # the 8 of 52_8

log = logging.getLogger("jaxllm")


def require_library() -> None:
    if not importlib.util.find_spec("math_verify"):
        raise JaxllmError('match = "math" needs math-verify: pip install math-verify')


@functools.lru_cache(1 << 16)
def equivalent(expected: str, answer: str) -> bool:
    if expected == answer or len(answer) > MAX_LENGTH:
        return expected == answer
    bases = [{*_BASE.findall(x)} for x in (expected, answer)]
    if all(bases) and bases[0] != bases[1]:  # The library ignores them. One may be left unsaid.
        return False
    a, b = lone_number(expected), lone_number(answer)
    if a is None or b is None:
        return _worker.ask(expected, answer)
    # Of two numbers, only a rounded one needs the library's judgement.
    rounded = a.denominator > 1 and abs(a - b) < abs(a) / 10_000
    return a == b or (rounded and _worker.ask(expected, answer))


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def ask(self, expected: str, answer: str) -> bool:
        with self._lock:
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            reply = b""
            try:
                process.stdin.write(json.dumps([expected, answer, MAX_SECONDS]).encode() + b"\n")
                reply = process.stdout.readline()
                status = None if reply else process.wait()
            finally:
                if not reply:  # After Ctrl-C too, or the next question would get this reply.
                    self._stop()
        if status == -signal.SIGPROF:
            log.warning(f"{answer!r:.60} counts as wrong: comparing it took over {MAX_SECONDS:g} s")
        elif status is not None:
            raise JaxllmError(f"math-verify ended with status {status} on {answer!r:.60}")
        return reply == b"True\n"

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("math_worker.py")],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONHASHSEED": "0"},
            start_new_session=True,
        )

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with process:
                process.kill()


_worker = _Worker()
