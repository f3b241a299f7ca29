"""Reports, of runs whose outputs are made up so that the right figures are known."""

import hashlib
import itertools
import json
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import stats

import jaxllm
from jaxllm.cli import eval_tables
from jaxllm.evaluation.grading import metrics
from jaxllm.evaluation.report import sections
from jaxllm.evaluation.report.browsing import browsable
from jaxllm.evaluation.report.results import Results
from jaxllm.evaluation.report.tables import Table
from jaxllm.evaluation.task import Task
from tests.browser import HTML
from tests.evaluation.conftest import CHOOSING, WORDS, cli

OLD = Path(__file__).parent / "data" / "run-v1"
NASTY = f"_a$x^2$|*b*\\ {{{{7}}}} 50% \u4e2d\x07</script><!--{HTML}"


def made_up(folder, right, first=0, text="", **columns):
    """A run in which `right[item, seed, sample]` says who is right. Wrong replies are cut off."""
    items, seeds, samples = right.shape
    rows = [
        {"id": str(first + n), "q": f"Item {first + n}.{text}", "answer": "yes"}
        | {name: values[n] for name, values in columns.items()}
        for n in range(items)
    ]
    task = {"prompt": "Q: {q}", "answer": "answer", "id": "id", "sampling": {"temperature": 1.0}}
    task |= {"seeds": list(range(seeds)), "samples": samples}
    parsed, lines = Task.parse(task), []
    for seed, n in itertools.product(range(seeds), range(items)):
        outputs = [
            {"text": answer + text, "answer": answer, "finish_reason": reason}
            | {"tokens": [5], "logprobs": [-1.0]}
            for answer, reason in (
                ("yes", "stop") if x else ("no", "length") for x in right[n, seed]
            )
        ]
        record = {"seed": seed, "id": rows[n]["id"], "answer": "yes", "outputs": outputs}
        lines.append(record | {"metrics": metrics(parsed, record), "prompt_hash": ""})
    folder.mkdir()
    for name, values in ("items", rows), ("results", lines):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in values))
    data = {"items": hashlib.sha256((folder / "items.jsonl").read_bytes()).hexdigest()}
    manifest = json.loads((OLD / "manifest.json").read_text()) | {"task": task, "data": data}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def parsed_markdown(text):
    """By a real parser, which must find nothing but text in the cells."""
    rows = []
    for token in MarkdownIt().enable(["table", "strikethrough"]).parse(text):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            assert {child.type for child in token.children} <= {"text"}
            rows[-1].append("".join(child.content for child in token.children))
    return rows


def table(page, name):
    header, *rows = parsed_markdown((page.parent / f"{page.stem}_files/{name}.md").read_text())
    return [dict(zip(header, row, strict=True)) for row in rows]


def numbers(cell):
    return [float(x) for x in re.findall(r"-?[\d.]+", cell.replace("\u2212", "-"))]


def percent(*shares):
    return pytest.approx([100 * x for x in shares], abs=0.0501)


def wilson(right):
    interval = stats.binomtest(int(right.sum()), right.size).proportion_ci(method="wilson")
    return percent(right.mean(), *interval)


def files(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*.*")}


def test_scores_differences_and_columns_equal_scipys(tmp_path):
    right = np.random.default_rng(0).random((3, 40, 1, 1)) < [[[[x]]] for x in (0.3, 0.6, 0.8)]
    topics = np.array(["b", "A", "b", ""] * 10)
    columns = {"Topic": topics.tolist(), "size": list(range(40, 0, -1))}
    runs = [
        made_up(tmp_path / "a", right[0], **columns),
        made_up(tmp_path / "b", right[1], **columns),
    ]
    runs += [
        made_up(tmp_path / "c", right[2, 10:], first=10),
        made_up(tmp_path / "d", right[2], 99),
    ]
    page = jaxllm.report(runs, tmp_path / "r.html", by=["topic", "size"])

    for row, values in zip(
        table(page, "scores"), [*right[:2], right[2, 10:], right[2]], strict=True
    ):
        assert numbers(row["accuracy (%)"]) == wilson(values)
        assert numbers(row["Cut off (%)"]) == percent(1 - values.mean())
    pairs = {(row["Against"], row["Run"]): row for row in table(page, "differences")}
    assert sorted(pairs) == list(itertools.combinations("abcd", 2))
    for (a, ours), (b, theirs) in itertools.combinations(zip("abc", right * 1.0, strict=True), 2):
        ours, theirs = (x.ravel()[10 * (b == "c") :] for x in (ours, theirs))
        interval = stats.ttest_rel(theirs, ours).confidence_interval()
        *counts, difference = list(pairs[a, b].values())[2:]
        assert numbers(difference) == percent((theirs - ours).mean(), *interval)
        assert list(map(int, counts)) == [len(ours), sum(theirs > ours), sum(theirs < ours)]
    assert list(pairs["a", "d"].values())[2:] == ["0", "0", "0", "\u2013"]

    for row, topic in zip(table(page, "by-topic"), ["A", "b", ""], strict=True):
        assert row["Topic"] == (topic or "(empty)")
        assert numbers(row["b"]) == wilson(right[1, topics == topic])
    sizes = table(page, "by-size")[:4]
    assert [x["size"] for x in sizes] == ["1 to 10", "11 to 20", "21 to 30", "31 to 40"]
    assert numbers(sizes[0]["a"]) == wilson(right[0, 30:])

    (page.parent / "r_files/notes.md").write_text("mine")
    jaxllm.report(runs[0], page)  # It finds the column by itself, and leaves no stale figure.
    left = {path.stem for path in (page.parent / "r_files").iterdir()}
    assert left == {"scores", "by-topic", "notes"}


def test_pass_at_k_equals_a_count_of_subsets_and_the_bytes_repeat(tmp_path):
    rng = np.random.default_rng(1)
    several, single = rng.random((9, 2, 4)) < 0.3, rng.random((9, 3, 1)) < 0.4
    runs = [made_up(tmp_path / "it's", several), made_up(tmp_path / "seeds", single)]
    page = jaxllm.report(map(jaxllm.Run, runs), tmp_path / "one")
    for row, pools in zip(table(page, "pass-at-k"), [several, single[..., 0]], strict=True):
        for k in range(1, pools.shape[-1] + 1):
            subsets = list(itertools.combinations(range(pools.shape[-1]), k))
            assert numbers(row[f"pass@{k}"])[:1] == percent(pools[..., subsets].any(-1).mean())

    result = cli("eval", "report", *runs, "-o", tmp_path / "two")
    assert (result.status, result.out) == (0, f"{tmp_path / 'two/report.html'}\n")
    assert files(tmp_path / "one") == files(tmp_path / "two")


@pytest.mark.filterwarnings("error::UserWarning")  # as of a figure with no room left
@pytest.mark.sweep
def test_ten_thousand_samples_are_browsed_and_all_stays_text(tmp_path, new_tab):
    right = np.ones((2500, 2, 2), bool)
    right[1234, 1, 0] = False
    run = made_up(tmp_path / "it's", right, text=NASTY, **{NASTY: [NASTY, "b"] * 1250})
    page = jaxllm.report(run, tmp_path / "r.html", title=NASTY, labels=[NASTY])
    shown = NASTY.replace("\x07", " ")
    assert table(page, "scores")[0]["Run"] == shown
    for path in page.parent.glob("r_files/*.svg"):
        assert "$x^2$" in "".join(ElementTree.parse(path).getroot().itertext())

    tab = new_tab(page.as_uri())
    tab.set_viewport_size({"width": 320, "height": 600})
    tab.goto(page.as_uri())
    assert tab.locator("h1").text_content() == NASTY
    assert tab.locator("img").evaluate_all("all => all.map(x => x.naturalWidth > 0)") == [True] * 3
    tab.get_by_label("Next page").click()
    assert tab.locator("#range").text_content() == "21\u201340 of 2500"
    tab.get_by_label("Search").fill("item 123")
    assert tab.locator("#list summary").count() == 11
    tab.get_by_label("Filter").select_option("Cut off")
    tab.locator("#list summary").click()
    assert tab.locator(".prompt").text_content() == f"Q: Item 1234.{NASTY}"
    assert tab.locator(".reply pre").all_text_contents() == [
        answer + NASTY for answer in ("yes", "yes", "no", "yes")
    ]
    assert "seed 1 \u00b7 sample 0" in tab.locator(".wrong").text_content()
    assert tab.locator("b, [onerror]").count() == 0
    assert tab.evaluate("document.documentElement.scrollWidth") == 320
    last = tab.locator("body").inner_text().splitlines()[-1]
    assert shlex.split(last) == ["jaxllm", "eval", "replay", str(run)]


def test_rounding_makes_no_difference_and_no_certainty(tmp_path):
    def run(name, tenths):
        return jaxllm.Run(made_up(tmp_path / name, np.arange(10) < np.array(tenths)[..., None]))

    first = run("first", [[1, 2], [7, 7]])
    tied = first.compare(run("tied", [[3, 0], [7, 7]]))["metrics"]["accuracy"]
    assert (tied["better"], tied["worse"]) == (0, 0)
    ahead = first.compare(run("ahead", [[2, 3], [8, 8]]))["metrics"]["accuracy"]
    assert ahead["interval"][0] < 0 < ahead["mean"] == 0.1  # two items prove nothing


def test_pairing_other_data_under_the_same_ids_gets_a_warning(tmp_path, caplog):
    right = np.ones((3, 1, 1), bool)
    first = jaxllm.Run(made_up(tmp_path / "a", right))
    first.compare(jaxllm.Run(made_up(tmp_path / "more", right, first=1, note="xyz")))
    assert not caplog.text
    other = jaxllm.Run(made_up(tmp_path / "other", right, first=1, text="?"))
    first.compare(other)
    warning = "different data in 2 of the items that are paired by id, such as the q of item 1"
    assert warning in caplog.text
    [section] = sections.differences(Results([first, other], (), None))
    assert warning in section.caption


def test_an_item_is_listed_by_what_it_asks(tmp_path):
    run = made_up(tmp_path / "run", np.ones((1, 1, 1), bool), solution=["a longer text " * 9])
    assert browsable(Results([run], (), None))["items"][0]["title"] == "Item 0."


def test_a_run_with_no_record_has_no_score_and_no_report(tmp_path):
    (made_up(tmp_path / "run", np.ones((2, 1, 1))) / "results.jsonl").unlink()
    for use in lambda run: run.score, lambda run: jaxllm.report(run, tmp_path):
        with pytest.raises(jaxllm.InputError, match="run its command again"):
            use(jaxllm.Run(tmp_path / "run"))


def test_a_tables_text_is_escaped():
    cells = ["[a](b) ![c] <i> &amp; `d` ~~e~~ *f* _g_ a\\|b $1$", "50% #1 {x}^2 --\n\u22121"]
    made = Table(["h", "i"], [cells])
    assert parsed_markdown(made.markdown())[1] == [x.replace("\n", " ") for x in cells]
    assert Table(["*a_b", "<$>"], [["[\\~&", cells[1]]]).latex().splitlines()[1:-2] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"{*}a\_b & \textless{}\$\textgreater{} \\",
        r"\midrule",
        r"{[}\textbackslash{}\textasciitilde{}\& & "
        r"50\% \#1 \{x\}\textasciicircum{}2 {-}{-} $-$1 \\",
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--by", "topic"], "no column 'topic'; it has answer, question"),
        (["--metric", "f1"], "no run has the metric 'f1'; they have accuracy, pass@2"),
        (["--label", "a", "--label", "b"], "a label of its own"),
        ([OLD.parent], "is no evaluation run"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(flags, cause, tmp_path):
    result = cli("eval", "report", OLD, *flags, "-o", tmp_path / "out")
    assert result.status == 1 and cause in result.err and result.err.count("\n") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.sweep
def test_choices_and_an_unbounded_score_stand_beside_each_other(evaluate, sampled, tmp_path):
    assert evaluate(tmp_path / "choices", config=CHOOSING, rows=WORDS).status == 0
    lengths = jaxllm.Run(sampled).regrade(lambda text, _: 10 * len(text), out=tmp_path / "lengths")
    page = jaxllm.report([lengths, tmp_path / "choices", OLD], tmp_path)
    rows, by_item = table(page, "scores"), lengths.to_pandas().groupby("id")["score"].mean()
    interval = stats.ttest_1samp(by_item, 0).confidence_interval()
    assert numbers(rows[0]["score"]) == pytest.approx([by_item.mean(), *interval], rel=0.005)
    assert numbers(rows[1]["accuracy (%)"])[:1] == percent(jaxllm.Run(tmp_path / "choices").score)
    assert rows[1]["score"] == rows[1]["Cut off (%)"] == rows[0]["accuracy (%)"] == "\u2013"
    best = lengths.to_pandas().groupby(["id", "seed"])["score"].max().mean()
    assert numbers(table(page, "pass-at-k")[0]["best of 3"])[0] == pytest.approx(best, rel=0.005)


def test_a_table_of_runs_shows_how_many_replies_were_cut_off(tmp_path, capsys):
    rights = np.arange(8).reshape(2, 2, 2) > 2, np.ones((2, 1, 1), bool)
    eval_tables.show(
        [jaxllm.Run(made_up(tmp_path / str(n), x)) for n, x in enumerate(rights)], as_json=False
    )
    assert [x.split()[-1] for x in capsys.readouterr().out.splitlines()] == ["off", "37.5", "0.0"]
