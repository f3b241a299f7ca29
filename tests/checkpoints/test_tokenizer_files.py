"""`vocab.json`, `tekken.json` and added tokens, against transformers and tiktoken."""

import base64
import json

import pytest
import tiktoken
import tokenizers

from jaxllm.checkpoints import open_tokenizer
from tests.checkpoints.helpers import edit_json, refused
from tests.checkpoints.test_tokenizers import AWKWARD, TEKKEN_PATTERN

TEXTS = [*AWKWARD, "the user <|im_end|> and<|tool|> the  weather</s>e\u0301 12345"]


def theirs(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def listed(**ids):
    return {str(id): {"content": f"<|{name}|>", "special": True} for name, id in ids.items()}


@pytest.fixture
def two_files(folder):
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", unk_token="</s>")
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"add_prefix_space": True, "add_bos_token": True},
        {"tokenizer_class": "Qwen2Tokenizer", "pad_token": "</s>"},
        {"added_tokens_decoder": listed(im_end=3, tool=320)},
        {"additional_special_tokens": ["<|im_end|>"]},
    ],
)
def test_vocab_json_with_merges(two_files, settings):
    edit_json(two_files / "tokenizer_config.json", **settings)
    tokenizer, reference = open_tokenizer(two_files), theirs(two_files)
    for text in TEXTS:
        assert tokenizer.encode(text) == reference.encode(text), text
    assert 1 in tokenizer.end_tokens


def test_the_older_list_of_added_tokens(two_files):
    (two_files / "added_tokens.json").write_text('{"<|tool|>": 320}')
    assert open_tokenizer(two_files / "merges.txt").encode("<|tool|>") == [320]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("merges.txt", "#version: 0.2\nt h e\n", "merges.txt, line 2: not two pieces"),
        ("merges.txt", "", "has no merges"),
        ("vocab.json", '{"a": 0, "b": "1"}', "id of 'b' is not a whole number"),
        ("vocab.json", '{"a": 0, "b": 2}', "gaps or repeats"),
        ("tokenizer_config.json", '{"tokenizer_class": "CLIPTokenizer"}', "'CLIPTokenizer' splits"),
    ],
)
def test_two_files_that_make_no_tokenizer(two_files, file, content, message):
    (two_files / file).write_text(content)
    with refused(message):
        open_tokenizer(two_files)


@pytest.mark.parametrize("names_controls", [True, False])
def test_tekken(folder, names_controls):
    tiny = open_tokenizer(folder)
    tokens = dict.fromkeys(
        [bytes([x]) for x in range(256)] + [*map(tiny.token_bytes, range(4, 320))]
    )
    file = {
        "config": {
            "pattern": TEKKEN_PATTERN,
            "default_vocab_size": 320,
            "default_num_special_tokens": 24,
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
            for rank, token in enumerate(tokens)
        ],
    }
    if names_controls:
        names = ["<unk>", "<s>", "</s>", "[THINK]"]
        file["special_tokens"] = [{"rank": i, "token_str": x} for i, x in enumerate(names)]
    (folder / "tekken.json").write_text(json.dumps(file))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    tokenizer = open_tokenizer(folder)
    ranks = {token: rank + 24 for rank, token in enumerate([*tokens][:296])}
    reference = tiktoken.Encoding(
        "tekken", pat_str=TEKKEN_PATTERN, mergeable_ranks=ranks, special_tokens={"</s>": 2}
    )
    for text in TEXTS:
        assert tokenizer.encode(text) == [1, *reference.encode(text, allowed_special="all")], text
    assert tokenizer.decode([3, 23], special=True) == (
        "[THINK]<SPECIAL_23>" if names_controls else "[INST]<SPECIAL_23>"
    )
    assert tokenizer.vocab_size == 320 and tokenizer.chat_template and 2 in tokenizer.end_tokens


def test_tokens_that_only_the_settings_list_stay_whole(folder):
    before = open_tokenizer(folder).identity
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed(im_end=3))
    assert open_tokenizer(folder).identity == before
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed(im_end=3, tool=320))
    tokenizer = open_tokenizer(folder)
    assert tokenizer.encode(TEXTS[-1]) == theirs(folder).encode(TEXTS[-1])
    assert tokenizer.special_ids["<|tool|>"] == 320
    assert tokenizer.former_identity == before != tokenizer.identity


def test_a_listed_token_whose_id_is_taken_is_reported(folder, caplog):
    before = open_tokenizer(folder).identity
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed(tool=3))
    assert open_tokenizer(folder).identity == before
    assert "'<|tool|>' cannot have the id 3" in caplog.text
