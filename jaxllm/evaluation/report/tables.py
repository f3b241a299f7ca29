"""A table of text, as Markdown and as LaTeX."""

import re
from typing import NamedTuple

_LATEX = str.maketrans(
    {x: f"\\{x}" for x in "#$%&_{}"}
    # In braces these neither join into ligatures nor count as an argument of the `\\` above them.
    | {x: f"{{{x}}}" for x in "[*-`'"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "\N{MINUS SIGN}": "$-$",
        "\N{GREEK CAPITAL LETTER DELTA}": r"$\Delta$",
    }
)


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    names: int = 1  # columns of text, before those of numbers

    def markdown(self) -> str:
        header, *rows = (
            [re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", one_line(cell)) for cell in row]
            for row in (self.header, *self.rows)
        )
        rule = [":--"] * self.names + ["--:"] * (len(header) - self.names)
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))

    def latex(self) -> str:
        header, *rows = (
            " & ".join(one_line(cell).translate(_LATEX) for cell in row) + r" \\"
            for row in (self.header, *self.rows)
        )
        columns = "l" * self.names + "r" * (len(self.header) - self.names)
        lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
        return "\n".join([*lines, header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def one_line(text: str, most: int | None = None) -> str:
    """Without line ends, or the control characters that XML and TeX refuse."""
    text = " ".join("".join(x if x.isprintable() else " " for x in text).split())
    if most is None or len(text) <= most:
        return text
    return f"{text[: most // 2]}\u2026{text[-most // 2 :]}"  # labels often differ only at the end
