"""A script that answers `mathematics.py`: a line of JSON in, True or False out."""

import contextlib
import functools
import json
import logging
import signal
import sys
from typing import Any, NoReturn


def main() -> None:
    import math_verify
    import sympy.physics.units  # `simplify` imports it, and it reads its own names as text
    from sympy.core import random
    from sympy.parsing import sympy_parser

    def read_number(text: str, *_: Any, **__: Any) -> Any:
        return sympy.Integer(int(text)) if text.lstrip("+-").isdigit() else sympy.Float(text)

    def refuse(*_: Any) -> NoReturn:
        raise ValueError("an answer is never run as code")

    def simplify_unless_nonzero(difference: Any) -> Any:
        """Most wrong answers differ at any point, which is far quicker to see than to prove."""
        with contextlib.suppress(Exception):  # It has no such value, or none that is precise.
            symbols = enumerate(sorted(difference.free_symbols, key=str))
            point = {symbol: sympy.Rational(137 + 29 * n, 100) for n, symbol in symbols}
            if abs(complex(value := difference.xreplace(point).evalf(strict=True))) > 1e-3:
                return value
        return sympy.simplify(difference)

    @functools.lru_cache(1 << 14)
    def parse(text: str) -> Any:
        latex = [math_verify.LatexExtractionConfig()]
        return math_verify.parse(rf"$\boxed{{{text}}}$", latex, "first_match", "first_match", None)

    # SymPy reads text with `eval`. The LaTeX parser needs that for numerals alone.
    sympy_parser.parse_expr, sympy_parser.eval_expr = read_number, refuse
    math_verify.grader.simplify = simplify_unless_nonzero
    logging.disable()
    for line in sys.stdin:
        *texts, seconds = json.loads(line)
        random.seed(0)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # The signal ends this process.
        print(math_verify.verify(*map(parse, texts), timeout_seconds=None), flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
