"""Finding the answer in a reply or in the data, in one spelling where that is possible."""

import re
import unicodedata

from jaxllm.errors import InputError
from jaxllm.evaluation.numerals import (
    is_operand,
    lone_number,
    number_in_words,
    numbers_in,
    spelled,
    value_of,
)
from jaxllm.evaluation.task import Task

Span = tuple[int, int, str]  # a start, an end, and the text between the delimiters

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s${}]+))")
_MARKER = re.compile(
    r"""(?:(?P<final>final\ )?(?<!check\ the\ )(?<!verify\ the\ )\banswer[*_"]*
      (?:\ is\b(?!\ (?:not|wrong|(?:in)?correct|consistent|reasonable)\b)[*_]*:?
        |(?P<heading>\ ?:|(?=\n))(?![\s*_]*\n1[.)]\ ))|<answer>
      |\#{4}(?=\ *[-$\\]*[0-9](?![0-9]*[.)]\ )))  # GSM8K's, and no numbered heading
    [\s*_]*+(?P<sentence>(?:\\\[.{0,500}?\\]|\$\$.{0,500}?\$\$|(?!\.\s|</answer>)[^\n])*)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_REASON = re.compile(r"(?<=[0-9$*}])(?: [a-z]+)?,? \(?(?:since|because)\b.*")
_FORMULA = re.compile(
    r"\$\$(.{1,500}?)\$\$|\\\[(.{1,500}?)\\]|\\\((.{1,500}?)\\\)"
    r"|(?<!\\)\$((?:\\.|[^$\n\\]){1,500})\$(?![0-9])",  # but not $5 and $6
    re.DOTALL,
)
_BARE_FORMULA = re.compile(  # in a sentence: a point such as (3, 4), or a sum with a root or π
    r"(?<!\S)(?:\S+ [-+*/] )*(?:\S*(?:[√π]|sqrt)\S*|\(-?[0-9./]+(?:, -?[0-9./]+)+\))"
    r"(?: [-+*/] \S+)*(?=[^0-9]*\Z)"
)
_BOLD = re.compile(r"(?<=\S) \*\*(\W{0,3}[0-9][^*\n]*)\*\*")
_IN_A_LIST = re.compile(r"[\s$,]*(?:,|\band\b|\bor\b)[\s$]*")
_HEDGE = re.compile(r"[\s$*]*(?:,|,? or\b)[\s$*]*")
_WORD = re.compile(
    r"(?<![\\a-zA-Z])(?!sqrt|sin|cos|tan|log)[a-zA-Z]{3,}|\b(?i:is|it|so|in|to|of)\b"
    r"|[\u0400-\u1fff\u3040-\ud7af]"  # scripts that formulas do not use
)
_COMMAND = re.compile(r"\\text\w*\{[^{}]*}|\\(?:begin|end)\{\w*}")


def after_thought(text: str) -> str:
    """For a text that the engine has not split. A thought that never ends leaves no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def extract_answer(task: Task, reply: str) -> str | None:
    text = excerpt(reply, task.extract)
    read = {"exact": _exact, "number": _final_number, "math": _final_expression}[task.match]
    return read(text) or None


def right_answer(task: Task, solution: str) -> str:
    """In the same form. A number must stand alone, so that (3) or 1,5 is never misread."""
    if not (text := excerpt(solution, task.answer_extract)):
        if task.answer_extract is None:
            raise InputError("an accepted answer is empty")
        raise InputError(f"answer_extract finds nothing in the text that ends {solution[-40:]!r}")
    if task.match == "exact":
        return _exact(text)
    if task.match == "math":
        return _expression(_last_list(text, _boxes(text) or _formulas(text)) or text)
    if (value := lone_number(text.removesuffix("%").rstrip())) is None:
        raise InputError(
            f"the answer {text!r:.40} is no plain number; write it as -1234.5 or 1/2, "
            'pick it out with answer_extract, or set match to "math"'
        )
    return spelled(value)


def excerpt(text: str, pattern: str | None) -> str:
    """The last match's first group that took part, or else that whole match."""
    if pattern is not None:
        if not (matches := list(re.finditer(pattern, text))):
            return ""
        text = next((group for group in matches[-1].groups() if group is not None), matches[-1][0])
    return text.strip()


def fold_boolean(text: str) -> str:
    return text.lower() if text.lower() in ("true", "false") else text


def _exact(text: str) -> str:
    """Without the differences that no reader can see."""
    return fold_boolean(unicodedata.normalize("NFC", text).replace("\u00a0", " "))


def _final_number(text: str) -> str:
    """The number that the reply marks as its answer, or else its last one."""
    stated = _stated(text)
    bold = _BOLD.findall(text.rpartition("\n")[2])[-1:]
    stressed = [] if _opens_with_answer(stated) else _BOLD.findall(stated)[-1:]
    boxed = re.sub(r"!\Z", "!$", _last_list(text, _boxes(text)))  # It ends a formula, as $ does.
    for part in boxed, *stressed, stated, *bold:
        if numbers := numbers_in(part := re.split(r"=|≈|\\approx", part)[-1]):
            # "18 eggs in 3 days" opens with its answer, and "In 3 days she lays 18" ends with it.
            if _opens_with_answer(part):
                numbers = numbers[:2] if _hedged(numbers[:2]) else numbers[:1]
            if is_operand(numbers[-1]) or _hedged(numbers[-2:]):
                return ""
            break
    else:
        numbers = numbers_in(text)
    if not numbers:
        return "" if (word := number_in_words(text)) is None else str(word)
    return "" if (value := value_of(numbers[-1])) is None else spelled(value)


def _opens_with_answer(text: str) -> bool:
    """With a number or a formula, and not with words or with a calculation."""
    if not (numbers := numbers_in(text)):
        return not _WORD.search(_COMMAND.sub("", text))
    return not (_WORD.search(numbers[0].string, 0, numbers[0].start()) or is_operand(numbers[0]))


def _hedged(numbers: list[re.Match[str]]) -> bool:
    """Whether two numbers are rival answers, as in "18 or 19"."""
    if len(numbers) < 2 or value_of(numbers[0]) == value_of(numbers[1]):
        return False
    return bool(_HEDGE.fullmatch(numbers[0].string, numbers[0].end(), numbers[1].start()))


def _final_expression(text: str) -> str:
    """The last box; or else, in the stated answer or the last line, a formula or a number."""
    if boxed := _last_list(text, _boxes(text)):
        return _expression(boxed)
    part = _stated(text) or text
    formulas = _formulas(part)
    if re.search(r"[0-9]|\\[a-z]", part):  # The x of "5 is the value of $x$" only names it.
        formulas = [span for span in formulas if not re.fullmatch(r"\s*[a-zA-Z]\s*", span[2])]
    if formulas and not re.search("[0-9]", part[formulas[-1][1] :]):
        return _expression(_last_list(part, formulas))
    if _WORD.search(_COMMAND.sub("", part)) or "\n" in part:
        if bare := _BARE_FORMULA.search(part[-200:]):
            return _expression(bare[0].rstrip(","))
        return _final_number(text) or ("" if re.search(r"\s", part) else _expression(part))
    return _expression(part)


def _expression(text: str) -> str:
    text = " ".join(text.strip("*. \n").split()) if text[:1] != "." else text
    text = re.sub(r"√([0-9.]+|\w)|(?:√|(?<!\\)sqrt)\(([^()]*)\)", r"\\sqrt{\1\2}", text)
    text = re.sub(r"^\\text\w*\{ ?([-0-9.,]*[0-9])(?: [a-z ]+)?}$", r"\1", text)
    return text if (value := lone_number(text)) is None else spelled(value)


def _stated(text: str) -> str:
    """The sentence after the last "answer is", "Answer:" or "####"."""
    for marker in reversed(list(_MARKER.finditer(text))):
        if marker["sentence"] and not _heads_solution(marker):
            return _REASON.sub("", marker["sentence"])
    return ""


def _heads_solution(marker: re.Match[str]) -> bool:
    """Whether it is an "Answer:" with a first step after it, and most of the working to come."""
    text, sentence = marker.string, marker["sentence"]
    if marker["heading"] is None or marker["final"] or _opens_with_answer(sentence):
        return False
    if _FORMULA.match(sentence) and "=" not in sentence:
        return False
    before, after = (
        sum(map(str.isdigit, x)) for x in (text[: marker.start()], text[marker.end() :])
    )
    return after > before


def _boxes(text: str) -> list[Span]:
    spans = []
    for box in list(_BOX.finditer(text))[-16:]:
        if box[1]:
            spans.append((*box.span(), box[1]))
            continue
        depth = 1
        for brace in re.compile(r"\\.|[{}]").finditer(text, box.end()):
            if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
                spans.append((box.start(), brace.end(), text[box.end() : brace.start()]))
                break
    return [span for span in spans if span[2].strip()]


def _formulas(text: str) -> list[Span]:
    return [(*x.span(), x[x.lastindex or 0]) for x in _FORMULA.finditer(text)]


def _last_list(text: str, spans: list[Span]) -> str:
    """The last span, after those that a comma, "and" or "or" joins to it."""
    found = spans[-1:]
    for span in reversed(spans[:-1]):
        if not _IN_A_LIST.fullmatch(text, span[1], found[0][0]):
            break
        found.insert(0, span)
    return ", ".join(dict.fromkeys(inner.strip() for _, _, inner in found))
