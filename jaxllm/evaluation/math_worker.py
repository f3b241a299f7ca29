"""A script that answers `mathematics.py`: a line of JSON in, True or False out."""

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

    # SymPy reads text with `eval`. The LaTeX parser needs that for numerals alone.
    sympy_parser.parse_expr, sympy_parser.eval_expr = read_number, refuse
    logging.disable()
    latex_only = [math_verify.LatexExtractionConfig()]
    for line in sys.stdin:
        *texts, seconds = json.loads(line)
        random.seed(0)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # The signal ends this process.
        expected, answer = (
            math_verify.parse(
                rf"$\boxed{{{text}}}$", latex_only, "first_match", "first_match", None
            )
            for text in texts
        )
        print(math_verify.verify(expected, answer, timeout_seconds=None), flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
