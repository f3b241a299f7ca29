"""llama.cpp and transformers, each as a function that evaluates tokens.

Neither samples, which favours them: jaxllm's figures include its sampler.
"""

import weakref
from collections.abc import Callable

# (tokens, start, copies): evaluates them in that many sequences, in place of all from `start` on.
Evaluate = Callable[[list[int], int, int], None]


class LlamaCpp:
    def __init__(self, path: str, threads: int) -> None:
        import llama_cpp as api
        from llama_cpp._logger import set_verbose

        set_verbose(False)
        api.llama_backend_init()
        self.model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        self.api, self.threads, self.nbytes = api, threads, api.llama_model_size(self.model)
        weakref.finalize(self, api.llama_model_free, self.model)

    def open(self, flash: bool, cells: int, sequences: int) -> Evaluate:
        """A new context, with that many cells for each sequence."""
        api = self.api
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = cells * sequences
        settings.n_seq_max = sequences
        settings.n_threads = settings.n_threads_batch = self.threads
        settings.flash_attn_type = int(flash)
        context = api.llama_init_from_model(self.model, settings)
        batch = api.llama_batch_init(cells * sequences, 0, 1)

        def evaluate(tokens: list[int], start: int, copies: int) -> None:
            for seq in range(sequences):  # a recurrent model does not take -1 for all of them
                api.llama_memory_seq_rm(api.llama_get_memory(context), seq, start, -1)
            batch.n_tokens = len(tokens) * copies
            for index in range(batch.n_tokens):
                seq, offset = divmod(index, len(tokens))
                batch.token[index], batch.pos[index] = tokens[offset], start + offset
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, seq
                batch.logits[index] = offset == len(tokens) - 1
            if api.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
            api.llama_synchronize(context)

        weakref.finalize(evaluate, api.llama_free, context)
        return evaluate


def transformers(path: str, threads: int) -> tuple[Evaluate, int]:
    """Also gives the bytes of its weights."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model, past = AutoModelForCausalLM.from_pretrained(path, dtype="auto"), None

    @torch.inference_mode()
    def evaluate(tokens: list[int], start: int, copies: int) -> None:
        nonlocal past
        if start:
            past.crop(start)
        ids = torch.tensor([tokens] * copies)
        past = model(ids, past_key_values=past if start else None, logits_to_keep=1).past_key_values

    return evaluate, model.get_memory_footprint()
