"""Right and wrong answers, as replies to GSM8K and MATH are written. The labels are a model's."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm.evaluation import mathematics
from jaxllm.evaluation.grading import Grader
from jaxllm.evaluation.numerals import lone_number, spelled
from jaxllm.evaluation.task import Task
from tests.evaluation.conftest import read_items

# The right answer, a reply, and whether that is right. These hold for "number" and for "math".
NUMBERS = [
    ("18", "She makes 9 * 2 = $18 every day.\n#### 18", True),
    ("18", "So she makes $18.00 at the market.", True),
    ("18", "The answer is 18 dollars, for the 9 eggs left after 7 are used.", True),
    ("18", "**Answer:** 18\n\nLet me know if you want 2 more examples!", True),
    ("18", "**Final Answer**\n\n18\n\nCheck: 18 / 2 = 9", True),
    ("18", "Answer: Over the 3 days she earns $18.", True),
    ("18", "Therefore, Janet makes **$18** every 1 day.", True),
    ("18", "The final answer is $\\boxed{18}$. I hope it is correct.", True),
    ("18", "\\[\n\\boxed{\\$18}\n\\]\nThat took 3 steps.", True),
    ("18", "\\boxed{18 \\text{ dollars}}", True),
    ("18", "I get \\boxed{17}. Wait, I dropped one egg. So \\boxed{18}", True),
    ("18", "The answer is 9 * 2 = 18.", True),
    ("18", "<answer>18</answer> in 2 steps", True),
    ("18", "#### 1. Count the eggs\nThere are 9.\n#### 2. Sell them\nShe gets 18", True),
    ("18", "<think>Is it \\boxed{17}? No.</think>\nShe makes 18 dollars.", True),
    ("18", "<think>The answer is 18, or is it", False),
    ("18", "<think>The answer is 18.</think> I cannot tell.", False),
    ("18", "The answer is 17 or 18.", False),
    ("18", "The answer is 18 or 19.", False),
    ("18", "\\boxed{17} or \\boxed{18}", False),
    ("18", "She has 18 eggs, so the answer is 36.", False),
    ("18", "I get \\boxed{18}. No, it is \\boxed{17}", False),
    ("18", "The answer is 180.", False),
    ("18", "The answer is -18.", False),
    ("18", "The answer is 1.8", False),
    ("18", "Answer: Janet has 16 eggs. She uses 7, so 9 remain. She makes 9*2 = 18 dollars.", True),
    ("16", "Answer:\nJanet has 16 eggs.\nShe sells 9.\nSo she makes $18.", False),
    ("18", "Answer: 16 - 7 = 9 eggs are left. They bring 9 * 2 = 18 dollars.", True),
    ("18", "To find the answer:\n1. She has 16 eggs.\n2. She sells 9.\nShe makes $18.", True),
    ("18", "Let's work out the answer\n\nStep 1: 16-7 = 9\nStep 2: 9*2 = 18", True),
    ("18", "9 * 2 = 18\nAnswer: She makes $18.\nThat took 2 steps.", True),
    ("18", "\\boxed{\\text{18 dollars}}", True),
    ("18", "Final answer: She makes $18.\nThat took 2 steps.", True),
    ("18", "**Final Answer:** Janet makes **$18** from 9 eggs.", True),
    ("18", "The answer is 18, since 16 - 3 - 4 = 9 eggs are sold.", True),
    ("18", "The answer is 18. This answer is correct because 9 x 2 works.", True),
    ("18", "The answer is 18.\nTo check the answer: 18 / 2 = 9 eggs.", True),
    ("18", "So the answer is 9 * 2, which is 18.", True),
    ("18", '{"answer": 18, "confidence": 0.9}', True),
    ("18", "答案是18。", True),
    ("16", "The answer is not 16. She makes 18.", False),
    ("9", "So the answer is 9 * 2", False),
    ("5", "\\boxed{5!}", False),
    ("5", "The answer is $5!$.", False),
    ("5", "So the answer is 5! Well done.", True),
    ("120", "\\boxed{5! = 120}", True),
    ("2", "\\boxed{5! \\cdot 2}", False),
    ("5", "\\boxed{\\binom{5}{2}}", False),
    ("2", "\\boxed{\\log_2 8}", False),
    ("2", "\\boxed{\\ln 2}", False),
    ("3", "\\boxed{\\sqrt[3]{8}}", False),
    ("2", "\\boxed{2^n}", False),
    ("3", "\\boxed{3i}", False),
    ("1", "\\boxed{1+\\sqrt{2}}", False),
    ("3", "\\boxed{\\frac{\\pi}{3}}", False),
    ("3", "\\boxed{3x}", False),
    ("0", "\\boxed{0.\\overline{3}}", False),
    ("-10", "\\boxed{- 10}", True),
    ("10000", "It is 10 000 dollars.", True),
    ("18", "", False),
    ("4", "A dog has four legs.", True),
    ("4", "It is four hundred.", False),
    ("1", "No one can tell.", False),
    ("70,000", "His profit is $70,000.", True),
    ("70000", "\\boxed{70{,}000}", True),
    ("70000", "\\boxed{\\$70,\\!000}", True),
    ("70000", "That is 70\u202f000 euros.", True),
    ("70000", "It is $7,000.", False),
    ("1500000", "The city has 1.5 million people.", True),
    ("1000", "about 1e3", True),
    ("3", "about 1e3", False),
    ("1.2E+03", "It is 1,200.", True),
    ("300000000", "\\boxed{3 \\times 10^{8}}", True),
    ("8", "It is 3 x 10^8", False),
    ("1024", "There are 2^10 ways", True),
    ("0.5", "He ate 1/2", True),
    ("2", "He ate 1/2", False),
    ("1/2", "The probability is 0.50.", True),
    ("1/2", "So it is $\\dfrac{2}{4}$.", True),
    ("1/2", "\\boxed{\\frac12}", True),
    ("0.5", "The answer is 1/2 or 0.5.", True),
    ("2.5", "She needs 2 1/2 cups.", True),
    ("2.5", "She needs 2½ cups.", True),
    ("2.5", "\\boxed{2\\frac{1}{2}}", True),
    ("-3/4", "\\boxed{-\\frac{3}{4}}", True),
    ("3/4", "\\boxed{\\frac{4}{3}}", False),
    ("1/3", "It is about 0.33", False),
    ("-5", "The temperature is \u22125 °C.", True),
    ("5", "The temperature is -5 degrees.", False),
    ("25", "The area is 25 cm^2.", True),
    ("2", "The area is 25 cm^2.", False),
    ("25", "The area is 25 m².", True),
    ("60", "So 60% of them dance.", True),
    ("60%", "\\boxed{60\\%}", True),
    ("12", "He earns $12/hour.", True),
    ("7", "It costs $5 and $2, so $7 in all", True),
    ("2", "\\boxed{\\sqrt{2}}", False),
    ("2", "\\boxed{2\\pi}", False),
    ("1", "\\boxed{1/0}", False),
    ("1", "1e999999999", False),
    ("1", "9" * 5000, False),
]

MATHEMATICS = [
    ("\\frac{\\sqrt{2}}{2}", "Thus $\\sin x = \\boxed{\\frac{1}{\\sqrt{2}}}$.", True),
    ("\\frac{\\sqrt{2}}{2}", "\\boxed{\\frac{\\sqrt{3}}{2}}", False),
    ("2\\sqrt{3}", "The answer is $\\sqrt{12}$.", True),
    ("2\\sqrt{3}", "The side is \\(3\\sqrt{2}\\).", False),
    ("So the sum is $\\boxed{3\\pi}$, by $x=2$.", "Final answer: $3 \\pi$", True),
    ("3\\pi", "\\boxed{3}", False),
    ("\\frac{1}{3}", "\\boxed{0.333333}", True),
    ("x^2+2x+1", "\\boxed{(x+1)^2}", True),
    ("x^2+2x+1", "The answer is x^2 + 2x + 1.", True),
    ("x^2+2x+1", "\\boxed{(x-1)^2}", False),
    ("5", "\\boxed{x = 5}", True),
    ("5", "Solving gives $x=5$.", True),
    ("90^\\circ", "\\boxed{90}", True),
    ("\\left( 3, \\frac{\\pi}{2} \\right)", "\\boxed{(3, \\pi/2)}", True),
    ("(1,2)", "\\boxed{(2,1)}", False),
    ("[2,5]", "\\boxed{\\left[ 2, 5 \\right]}", True),
    ("[2,5]", "\\boxed{2}", False),
    ("[2,5)", "\\boxed{(2,5)}", False),
    ("(-\\infty, 0) \\cup (1, \\infty)", "\\boxed{(1,\\infty)\\cup(-\\infty,0)}", True),
    ("-2, 1", "The roots are $\\boxed{1}$ and $\\boxed{-2}$.", True),
    ("-2, 1", "\\boxed{1}", False),
    ("6 - 5i", "\\boxed{-5i + 6}", True),
    ("\\text{Evelyn}", "The fastest is \\boxed{Evelyn}", True),
    ("\\text{(C)}", "\\boxed{\\text{(B)}}", False),
    ("y = 2x + 3", "The answer is:\n\\[\ny = 3 + 2x\n\\]", True),
    ("1", "\\boxed{\\sin^2 x + \\cos^2 x}", True),
    ("x > 2", "\\boxed{2 < x}", True),
    ("\\frac{\\sqrt3}{2}", "Thus $\\frac{\\sqrt3}{2}$ is the value of $x$.", True),
    ("5", "The answer is 5 for $x$.", True),
    ("3\\sqrt{13}", "**Answer:** 3√13 units", True),
    ("1+\\sqrt{51}", "So the length is 1 + sqrt(51).", True),
    ("(3,4)", "So the point is (3, 4).", True),
    ("4", "So the point is (3, 4).", False),
    ("10^{30}(x+1)^2", "\\boxed{10^{30}(x^2+2x+1)}", True),
    ("2+\\sqrt3", "Answer: $2+\\sqrt{3}$\nThat took 4 steps.", True),
    ("120", "\\boxed{5!}", True),
    ("52_8", "\\boxed{52_{8}}", True),
    ("52_8", "\\boxed{52}", True),
    ("52_8", "\\boxed{52_9}", False),
    ("52_8", "\\boxed{53_8}", False),
    ("4210_{5}", "The answer is $4210_{15}$.", False),
    (
        "\\begin{pmatrix} 1/2 \\\\ 2 \\end{pmatrix}",
        "\\boxed{\\begin{pmatrix} \\frac{1}{2} \\\\ 2 \\end{pmatrix}}",
        True,
    ),
    ('["\\\\pi", "e"]', "\\boxed{e}", True),
    ("\\frac{1}{2}", "So it is \\boxed{\\frac{1}{", False),
]

EXACT = [
    ("TRUE", "true", True),
    (True, " True\n", True),
    ("FALSE", "true", False),
    ("Paris", "paris", False),
    ("Cafe\u0301\u00a0noir", "Café noir", True),
    ("3", "3.0", False),
    (["Paris", "City of Light"], "City of Light", True),
    ('["Paris", "City of Light"]', "Paris", True),
    ("['Paris', 'City of Light']", "Paris", True),
    ("['Paris' 'City of Light']", "City of Light", True),
    ("['Paris' 'City of Light']", "ParisCity of Light", False),
    ("[1, 2, 3]", "[1, 2, 3]", True),
    ('["[1, 2]"]', "1", False),
    ('["", "Paris", null]', "Paris", True),
    ("Paris", "<think>Rome?</think>\n\nParis", True),
]


def is_right(match, expected, reply):
    task = Task.parse({"prompt": "{q}", "answer": "a", "match": match})
    [item] = read_items([{"q": "?", "a": expected}], task)
    return Grader(task).graded(item, {"seed": 0, "outputs": [{"text": reply}]})["metrics"][
        "accuracy"
    ]


@pytest.mark.parametrize(
    ("match", "table"),
    [
        ("exact", EXACT),
        ("number", NUMBERS),
        ("math", MATHEMATICS),
        pytest.param("math", NUMBERS, marks=pytest.mark.sweep),
    ],
    ids=["exact", "number", "math", "numbers as math"],
)
def test_answers_are_graded_as_a_reader_would(match, table):
    assert [row for row in table if is_right(match, *row[:2]) != row[2]] == []


@given(st.fractions(max_denominator=10**6).filter(lambda x: abs(x) < 10**30))
def test_a_number_reads_back_from_its_spelling(value):
    assert lone_number(spelled(value)) == Fraction(spelled(value)) == value


def test_any_thread_may_grade():
    replies = [f"\\boxed{{\\sqrt{{{n}}}}}" for n in (4, 5, 9, 4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: is_right("math", "2", x), replies)) == [1, 0, 0, 1]


def test_an_answer_is_never_run_as_code(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for reply in code, f"\\boxed{{{code}}}", f"The answer is $\\text{{{code}}}$", "len('ab')":
        assert not is_right("math", "\\sqrt{4}", reply)
    assert not (tmp_path / "ran").exists()


@pytest.mark.sweep
def test_an_endless_comparison_is_wrong_and_grading_goes_on(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(mathematics, "MAX_SECONDS", 0.5)
        assert not is_right("math", "x", "\\boxed{9^{9^{9^{9}}} + x}")
    assert "counts as wrong" in caplog.text
    assert is_right("math", "2x", "\\boxed{x + x}")
