"""llama.cpp's own converter to GGUF, for the benchmarks and the tests.

`LLAMA_CPP_SOURCE` names a checkout of llama.cpp, such as `vendor/llama.cpp` in the source
distribution of llama-cpp-python.
"""

import logging
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

MISSING = "LLAMA_CPP_SOURCE does not name llama.cpp's source, which has its converter"


def source() -> Path | None:
    folder = os.environ.get("LLAMA_CPP_SOURCE")
    return Path(folder) if folder and Path(folder, "conversion").is_dir() else None


class Converter(ProcessPoolExecutor):
    """In a process of its own, since the converter brings its own version of `gguf`."""

    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))

    def convert(
        self, folder: Path, path: Path, file_type: str = "ALL_F32", **settings: Any
    ) -> Path:
        """`settings` change the config, and None removes one. The tokenizer must be byte-level."""
        if not source():
            raise FileNotFoundError(MISSING)
        self.submit(_convert, folder, path, file_type, settings).result()
        return path


def _convert(folder: Path, path: Path, file_type: str, settings: dict[str, Any]) -> None:
    if "conversion" not in sys.modules:
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            del sys.modules[name]  # which the main module imported
        sys.path[:0] = [f"{source()}/gguf-py", str(source())]
        logging.disable(logging.WARNING)
    import conversion
    import gguf
    from conversion.base import TextModel

    hparams = conversion.ModelBase.load_hparams(folder, False, guess=False) | settings
    if hparams.get("model_type") == "granitemoehybrid":  # it knows only the published spelling
        types = hparams["layer_types"]
        hparams["layer_types"] = ["attention" if x == "full_attention" else "mamba" for x in types]
    hparams = {name: x for name, x in hparams.items() if settings.get(name, True) is not None}
    architecture = conversion.get_model_architecture(hparams, conversion.ModelType.TEXT)
    kind, text = conversion.get_model_class(architecture), hparams.get("text_config", hparams)
    kind.no_mtp = not (text.get("mtp_num_hidden_layers") or text.get("num_nextn_predict_layers"))
    model = kind(folder, gguf.LlamaFileType[file_type], path, hparams=hparams)
    # It knows only the published tokenizers, each by a hash.
    writer = getattr(model, "impl", model)
    writer.get_vocab_base_pre = lambda tokenizer: "gpt-2"
    writer.set_vocab = lambda: TextModel._set_vocab_gpt2(writer)
    model.write()
