"""`tekken.json`: Mistral's tiktoken vocabulary, which follows its control tokens."""

import base64
from pathlib import Path

from jaxllm.checkpoints.reading import parsing, read_json
from jaxllm.checkpoints.tokenizers import vocabularies
from jaxllm.checkpoints.tokenizers.splittings import Splitting
from jaxllm.text.tokenizer import Tokenizer

TEKKEN = "tekken.json"

_MOST_CONTROLS = 2**16
# The first files, such as Mistral NeMo's, do not name their control tokens.
_FIRST_CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def read_tekken(path: Path) -> Tokenizer:
    file = read_json(path)
    with parsing(path, "as a Tekken vocabulary"):
        config, listed = file["config"], file.get("special_tokens") or ()
        count = config["default_num_special_tokens"]
        if not 0 < count <= _MOST_CONTROLS:
            raise ValueError(f"it claims {count} control tokens")
        names = {x["rank"]: x["token_str"] for x in listed} or dict(enumerate(_FIRST_CONTROLS))
        controls = [names.get(id, f"<SPECIAL_{id}>") for id in range(count)]
        # The file goes on beyond the tokens that the model has.
        entries = file["vocab"][: config["default_vocab_size"] - count]
        ranked = [(x["rank"], base64.b64decode(x["token_bytes"], validate=True)) for x in entries]
        splitting = Splitting((config["pattern"],), whole_words=True)
        backend = vocabularies.tiktoken(ranked, splitting, before=controls)
        vocabularies.wrap_texts(backend, first=controls.index("<s>"))
        special = {"bos_token": "<s>", "eos_token": "</s>"}
        return Tokenizer(backend, end_tokens=[controls.index("</s>")], special_tokens=special)
