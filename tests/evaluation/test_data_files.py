"""Data as people save it gives the same items, or a message with the line and the cause."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm import InputError
from jaxllm.evaluation.rows import structure
from jaxllm.evaluation.task import Task
from jaxllm.files.records import read_records
from tests.cli.conftest import SHAPE
from tests.evaluation.conftest import WORDS, cli, read_items, write

TASK = Task.parse({"prompt": "{context}", "choices": "endings", "answer": "label"})
LINES = "".join(json.dumps(row) + "\n" for row in WORDS)


def table(delimiter=",", header=("id", "context", "endings", "label"), label="{}", **style):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n", **style)
    writer.writerow(header)
    for row in WORDS:
        endings = json.dumps(row["endings"], separators=(",", ":"))
        writer.writerow([row["id"], row["context"], endings, label.format(row["label"])])
    return out.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + LINES.replace("}\n", "}\r\n\r\n"),
        LINES.replace('"label"', '"Label"').rstrip(),
        table(),
        table("\t"),
        table(quoting=csv.QUOTE_ALL),
        "\ufeff" + table(";", label="{},0").replace("\n", "\r\n"),
        "sep=;\n" + table(";"),
        'The 3" context, and more;;;\n\n' + table(";").replace("\n", ";\n;;;\n"),
        table(header=("ID", " Context ", "ENDINGS", "Label"), label=" {}.0"),
    ],
)
def test_every_way_of_saving_gives_the_same_items(tmp_path, text):
    plain = read_items(write(tmp_path / "plain.jsonl", LINES), TASK)
    saved = read_items(write(tmp_path / "saved.txt", text), TASK)
    assert [x.fields for x in saved] == [x.fields for x in plain]
    assert [(x.id, x.choices, x.answer) for x in saved] == [
        (x.id, x.choices, x.answer) for x in plain
    ]
    assert sorted(x.choices for x in saved) == sorted(row["endings"] for row in WORDS)


@given(
    st.lists(st.text('ab,;"\t|\n é', max_size=8).map("x{}".format), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
)
def test_any_cell_survives_a_table(tmp_path_factory, cells, delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([["Q", "A"], *([x, x] for x in cells)])
    path = write(tmp_path_factory.getbasetemp() / "cells.csv", out.getvalue())
    assert list(read_records(path, ["q", "a"]).values()) == [
        {"Q": x, "A": x} for x in map(str.strip, cells)
    ]


HEAD, ROW = "context,endings,label\n", 'a,"[1, 2]",0\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "is empty"),
        (HEAD, "a header and no rows"),
        (json.dumps(WORDS), "one JSON list"),
        (LINES + "{oops\n", "line 5: not JSON"),
        (LINES + '{"context": "a"}', "line 5: there is no field 'endings'"),
        (LINES.replace('"Once upon a"', "null"), "line 1: every field of the prompt is empty"),
        (LINES.replace("Once", "\\ud800"), "line 1: context is not valid Unicode"),
        ("title\ncontext,endings,lable\n" + ROW, "line 2: there is no field 'label'; did you"),
        ("context,endings,label,Label\n" + ROW, "'label' is given twice"),
        (HEAD + '"a\nb","[1, 2]",0\na,b,"[1, 2]",0\n', "line 4: 4 cells, but the header has 3"),
        (HEAD + ROW + "a\n", "line 3: 1 cells"),
        (HEAD + ROW + '"a,b,0\n', "line 3: a quote is out of place"),
        (HEAD + "a,b,0\n", "line 2: endings must be a list"),
        (HEAD + "a," + "[" * 100_000 + ",0\n", "line 2: endings must be a list"),
        (HEAD + "a,[1],0\n", "line 2: it needs two or more choices"),
        (HEAD + ROW.replace("0", "2"), "line 2: the answer '2' is none of 0, 1; answer_format"),
        (HEAD + ROW.replace("0", ""), "line 2: label is empty"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, text, cause):
    with pytest.raises(InputError) as error:
        read_items(write(tmp_path / "data.csv", text), TASK)
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("answer_format", "label"), [("index", 1), ("number", 2), ("letter", "b"), ("text", "B. 1")]
)
def test_a_label_means_what_the_task_says(tmp_path, answer_format, label):
    settings = {"prompt": "{q[1]}", "choices": ["A. {Option A}", "B. {option_b}"], "answer": "a"}
    task = Task.parse(settings | {"answer_format": answer_format})
    row = {"q": ["x", "y"], "option-a": 2, "Option B": 1, "a": label}
    [item] = read_items(write(tmp_path / "data.jsonl", [row]), task)
    assert (item.prompt, item.choices, item.answer) == ("y", ["A. 2", "B. 1"], 1)


def test_a_number_is_read_in_any_spelling_but_never_guessed_at(tmp_path):
    def item(number):
        task = Task.parse({"prompt": "{q}", "answer": "a", "match": "number"})
        [found] = read_items(write(tmp_path / "data.csv", f"q;a\nHow much?;{number}\n"), task)
        return found.id, found.answer

    assert item("-1250")[1] == "-1250"
    assert all(item(x) == item("-1250") for x in ("-1,250", "\u22121250.0", "-$1250.", "-1.25E+03"))
    for number in "1,5", "(3)", "3-", "#DIV/0!":
        with pytest.raises(InputError, match=r"line 2: the answer .* is no plain number"):
            item(number)


def test_equal_rows_are_two_items_but_equal_ids_are_an_error(tmp_path):
    path = write(tmp_path / "data.jsonl", WORDS[:1] * 2)
    first, second = read_items(path, TASK)
    assert second.id == first.id + "-2"
    with pytest.raises(InputError, match=r"line 2: the id '10' is also at .*line 1"):
        read_items(path, Task.parse(vars(TASK) | {"id": "id"}))


@pytest.mark.parametrize(
    "text",
    [
        '{"Item #": 7, "Meta": {"Topic": "sums", "tags": ["a", {"x": "b"}]}, "A": 1}',
        '{"Item #": 7.0, "meta.topic": "sums", "meta.tags": ["a", {"x": "b"}], "a": 1}',
        """,Item #,meta,a
0,7,"{'topic': 'sums', 'tags': array(['a', {'x': 'b'}], dtype=object)}",1""",
    ],
)
def test_templates_reach_any_column_and_nested_values(tmp_path, text):
    path = write(tmp_path / "data.txt", text)
    prompt = "{Item #}: {meta.topic} {meta.tags[0]} {meta.tags[1].x}"
    [item] = read_items(path, Task.parse({"prompt": prompt, "answer": "a"}))
    assert item.prompt == "7: sums a b"
    assert item.row["item #"] in (7, "7") and item.row["meta.topic"] == "sums"
    with pytest.raises(InputError, match=r"no field 'meta.topc'; did you mean 'meta.topic'"):
        read_items(path, Task.parse({"prompt": "{meta.topc}", "answer": "a"}))


@given(
    st.lists(st.text("ab ,'\"\\\n[é", max_size=30), max_size=9)
    | st.lists(st.integers(-999, 999), max_size=40)
)
def test_a_list_is_read_as_pandas_writes_it(values):
    array = np.array(values)
    for text in str(values), str(array), str(array.astype(object)), str(list(array)):
        assert structure(text) == values


@pytest.mark.parametrize("text", [str(np.arange(2000)), "[len('a')]", "[citation needed]", "{1}"])
def test_what_is_no_whole_list_stays_text(text):
    assert structure(text) == text


def test_prompts_files_carry_ids_and_metadata_to_the_output(tiny, tmp_path):
    tags = [{"id": 7, "metadata": {"Topic": ["é", None]}}, {}, {"id": "b"}]
    for command, fields, copies in (
        ("generate", {"max_tokens": 1, "n": 2}, 2),
        ("score", {"continuation": "b"}, 1),
    ):
        path = write(tmp_path / "prompts.jsonl", [{"prompt": "a"} | fields | x for x in tags])
        lines = cli(command, "-m", tiny(), *SHAPE, "--prompts", path).out.splitlines()
        found = [{k: x for k, x in json.loads(y).items() if k in tags[0]} for y in lines]
        assert found == [x for x in tags for _ in range(copies)]
