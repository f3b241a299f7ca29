"""Times transformers on random bf16 weights, with a static cache, and prints what it has so far.

On a GPU, `generate` then compiles its decode step. It decodes greedily, which favours it: jaxllm's
figures include a sampler.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers
from torch._dynamo.utils import counters

ROUNDS, WARM_UPS = 3, 2  # the first compiles, and the second records CUDA graphs


class FirstToken(transformers.StoppingCriteria):
    """Notes when the prompt is done, and stops nothing."""

    at: float | None = None

    def __call__(self, tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        self.at = self.at or now()
        return torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(model: torch.nn.Module, sequences: int, depth: int, new: int) -> list[float]:
    """The medians of the time to the first token, and of the time from there to the last."""
    rounds = []
    for _ in range(WARM_UPS + ROUNDS):
        prompts = torch.randint(model.config.vocab_size, (sequences, depth), device=model.device)
        first, started = FirstToken(), now()
        out = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=new,
            do_sample=False,
            cache_implementation="static",
            stopping_criteria=[first],
        )
        rounds.append((first.at - started, now() - first.at))
        assert out.shape == (sequences, depth + new)
    return [statistics.median(times) for times in zip(*rounds[WARM_UPS:], strict=True)]


def main(shape: str, platform: str, sizes: str) -> None:
    if platform != "cpu" and not torch.cuda.is_available():
        sys.exit(f"torch cannot use this {platform.upper()}")
    prompt, new, batch, depth = map(json.loads(sizes).get, ("prompt", "new", "batch", "depth"))
    config = transformers.AutoConfig.for_model(**json.loads(Path(shape).read_text()))
    with torch.device("cpu" if platform == "cpu" else "cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None
    figures = {}

    def note(**more: float) -> None:
        figures.update(more, compiled=counters["stats"]["unique_graphs"] > 0)
        print(json.dumps(figures), flush=True)

    # The shortest first, since a model may keep a longer cache, and would then read all of it.
    note(decode_per_second=(new - 1) / seconds(model, 1, 1, new)[1])
    note(prefill_per_second=prompt / seconds(model, 1, prompt, 1)[0])
    note(batch_per_second=batch * (new - 1) / seconds(model, batch, depth, new)[1])


if __name__ == "__main__":
    main(*sys.argv[1:])
