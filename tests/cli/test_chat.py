import pytest

from tests.cli.conftest import SHAPE, exact
from tests.scripted import THINKING, scripted


@pytest.fixture
def chat(cli, tiny):
    def talk(*turns, flags=("--json",), encoding="utf-8", end="\n"):
        stdin = "".join(turn + end for turn in turns).encode(encoding)
        usual = ("-m", tiny(), *SHAPE, "-n", 3, "-s", 7, "--ignore-eos")
        return cli("chat", *usual, *flags, stdin=stdin)

    return talk


def replies(result):
    return list(map(exact, result.records))


def test_each_line_is_a_turn_and_only_replies_reach_stdout(chat, generate):
    first, second = chat("hi", "", "the", "/exit", "never read").records
    assert exact(first) == exact(generate("-p", "hi", "--chat", "-n", 3, "--json").record)
    assert second["cached_tokens"] >= first["prompt_tokens"]
    assert chat("the", flags=("-p", "hi")).out == f"{first['text']}\n{second['text']}\n"


def test_undo_takes_back_a_turn(chat):
    assert replies(chat("hi", "oops", "/undo", "the"))[::2] == replies(chat("hi", "the"))


def test_retry_gives_the_next_sample(chat, generate):
    samples = generate("-p", "hi", "--chat", "-n", 3, "--json", "--samples", 3)
    assert replies(chat("hi", "/retry", "/retry")) == replies(samples)


def test_reset_keeps_only_the_system_prompt(chat):
    before, after = replies(chat("hi", "/reset", "hi", flags=("--json", "-sys", "so")))
    assert [before] == [after] != replies(chat("hi"))


def test_a_loaded_conversation_goes_on_as_if_never_stopped(chat, cli, tmp_path):
    path = tmp_path / "my talk"
    _, wanted = chat("hi", f"/save {path}", "the").records
    loaded = chat(f"/load '{path}'", "the").record
    assert exact(loaded) == exact(wanted)
    assert loaded["cached_tokens"] > 0
    assert cli("cache", "show", path, "--json").record["kind"] == "conversation"


def test_a_prompt_cache_never_replaces_a_conversation(chat, generate, tmp_path):
    path = tmp_path / "talk"
    chat("hi", f"/save {path}")
    saved = path.read_bytes()
    assert "only read" in generate("-p", "a", "--prompt-cache", path, "--prompt-cache-all").err
    assert "saved conversation" in generate("-p", "a", "--prompt-cache-out", path).error
    assert path.read_bytes() == saved


def test_a_full_context_drops_old_turns_and_says_so(chat):
    result = chat(*["hi"] * 6)
    assert len(result.records) == 6
    assert "dropped the oldest" in result.err


def test_a_double_slash_sends_a_slash(chat, generate):
    wanted = generate("-p", "/undo", "--chat", "-n", 3, "--json")
    assert replies(chat("//undo")) == replies(wanted)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_turns_saved_on_windows_are_the_same_turns(chat, encoding):
    assert replies(chat("hé", "the", encoding=encoding, end="\r\n")) == replies(chat("hé", "the"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/undo", "no turn to undo"),
        ("/retry", "no reply to retry"),
        ("/save", "/save FILE"),
        ("/load absent", "cannot read absent"),
        ("/load ~nobody-at-all/x", "cannot read"),
        ("~" * 70, "context of 64"),
        ("é", "not UTF-8"),
    ],
)
def test_a_piped_chat_stops_at_its_first_error(chat, line, cause):
    result = chat(line, "hi", encoding="latin-1")
    assert cause in result.error
    assert result.out == ""


def test_a_terminal_dims_the_thought_and_a_call_can_be_answered(cli, load, monkeypatch):
    llm = load(context=1024, slots=4, batch_size=16, cells=1536, chat_template=THINKING)
    monkeypatch.setattr("jaxllm.cli.flags.load", lambda values: llm)
    monkeypatch.delenv("NO_COLOR", raising=False)
    first = '<think>\na\n</think>\n\nSo.\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'

    def talk(*turns):
        with scripted(llm, first, "Done."):
            return cli("chat", "--tools", '[{"name": "f"}]', stdin="\n".join(turns).encode())

    assert talk("hi", "/result 9").out == f"{first}\nDone.\n"
    assert "no tool call is waiting" in talk("hi", "/result 9", "/result 9").error
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert talk("hi").out == "\x1b[2ma\x1b[0m\n\nSo.\nf {}\n"
