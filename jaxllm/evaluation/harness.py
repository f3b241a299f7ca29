"""A back end for lm-evaluation-harness. Importing this module registers it as `jaxllm`."""

import functools
import itertools
import json
import logging
import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import lm_eval.models  # noqa: F401  The harness lists its own back ends only in an empty registry.
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from jaxllm._version import __version__
from jaxllm.api import LLM
from jaxllm.checkpoints import PathLike
from jaxllm.engine.results import Completion
from jaxllm.errors import InputError
from jaxllm.evaluation import feeding
from jaxllm.evaluation.harness_arguments import generation_options, load, stop_strings
from jaxllm.options import Options, number
from jaxllm.text.continuation import continuation_tokens

log = logging.getLogger("jaxllm")


@register_model("jaxllm")
class JaxllmLM(TemplateLM):
    """Tokenizes and truncates as the harness's `hf` back end does, so that scores compare.

    `pretrained` is a model's name or a loaded `LLM`, and `arguments` are those of `jaxllm.load`.
    The harness has its own `batch_size`, so the tokens in one step are `batch_tokens` here.
    `dtype`, `revision`, `peft` and the three arguments about thinking are the `hf` back end's.
    """

    def __init__(
        self,
        pretrained: PathLike | LLM | None = None,
        *,
        seed: int = 0,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool = True,
        batch_tokens: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        if pretrained is None:
            raise InputError("name a model with --model_args pretrained=MODEL")
        self.llm = load(pretrained, max_length, batch_tokens, **arguments)
        thinking = {"enable_thinking": enable_thinking, "chat_template_kwargs": chat_template_args}
        self._chat_options = Options.parse(thinking)
        if str(think_end_token).isdigit():
            think_end_token = self.llm.tokenizer.decode([int(str(think_end_token))], special=True)
        self.think_end = str(think_end_token or ("</think>" if enable_thinking else ""))
        self._cuts: list[int] = []  # tokens lost by each prompt that was cut
        self.seed = number("seed", seed, 0, 2**64 - 1)
        self.max_length = min(max_length or self.llm.context, self.llm.context)
        self.max_gen_toks = max_gen_toks
        self.add_bos_token = add_bos_token
        # A question's choices come one after another, each with the same context.
        self._encode = functools.lru_cache(4)(self.llm.tokenizer.encode)

    @property
    def eot_token_id(self) -> int:
        return self._special_id("eos_token", min(self.llm.tokenizer.end_tokens, default=0))

    @property
    def prefix_token_id(self) -> int:
        return self._special_id("bos_token", self.eot_token_id)

    @property
    def tokenizer_name(self) -> str:
        return self.llm.tokenizer.identity

    def get_model_info(self) -> dict[str, Any]:
        return {"jaxllm_version": __version__, "fingerprint": self.llm.fingerprint}

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        add_special = self.add_bos_token if add_special_tokens is None else add_special_tokens
        return list(self._encode(string, add_special=add_special))

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.llm.engine.inputs.template.source if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        variables = dict(self._chat_options.chat_template_kwargs or {})
        if (thinking := self._chat_options.enable_thinking) is not None:
            variables["enable_thinking"] = thinking
        text = self.llm.engine.inputs.template.render(
            chat_history, add_generation_prompt=add_generation_prompt, **variables
        )
        if add_generation_prompt:
            return text
        # The model is to continue the last message, so what closes that message goes.
        last = chat_history[-1]["content"]
        for ending in last, last.strip():
            if ending in text:
                return text[: text.rindex(ending) + len(ending)]
        raise InputError("the chat template changes the last message, so it cannot be continued")

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if self._chat_options.enable_thinking:
            raise InputError("enable_thinking is for tasks that generate, and this one scores")
        for context, continuation in (request.args for request in requests):
            if not continuation:
                raise InputError(f"the continuation of {context[-60:]!r} is empty")
        return super().loglikelihood(requests, disable_tqdm)

    def _encode_pair(self, context: str, continuation: str) -> feeding.TokenPair:
        head, tail = super()._encode_pair(context, continuation)
        if not tail:  # It has merged into the context's last token, as the s of "cows" does.
            head = self.tok_encode(context)
            tail = continuation_tokens(self.llm.tokenizer, head, context, continuation)
        return head, tail

    def _loglikelihood_tokens(
        self,
        requests: Sequence[tuple[tuple[str, str] | None, list[int], list[int]]],
        disable_tqdm: bool = False,
        **_: Any,
    ) -> list[tuple[float, bool]]:
        # Sorting puts side by side the requests that share a prefix.
        order = sorted(range(len(requests)), key=lambda index: requests[index][1:])
        pairs = [self._fit(*requests[index][1:]) for index in order]
        self._warn_of_cuts(len(requests))
        scores, results = feeding.scores(self.llm, pairs), {}
        for index, score in zip(tqdm(order, "Scoring", disable=disable_tqdm), scores, strict=True):
            results[index] = score.logprob, score.greedy
            if key := requests[index][0]:
                self.cache_hook.add_partial("loglikelihood", key, results[index])
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners, windows = [], []
        for owner, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for pair in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                owners.append(owner)
                context, continuation = make_disjoint_window(pair)
                windows.append((None, context, continuation))
        parts: list[list[float]] = [[] for _ in requests]
        scores = self._loglikelihood_tokens(windows, disable_tqdm)
        for owner, (logprob, _) in zip(owners, scores, strict=True):
            parts[owner].append(logprob)
        return list(map(math.fsum, parts))

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts, texts = list(self._numbered(requests)), []
        self._warn_of_cuts(len(requests))
        bar = tqdm(requests, "Generating", disable=disable_tqdm)
        for request, completion in zip(bar, feeding.completions(self.llm, prompts), strict=True):
            texts.append(self._answer(completion, stop_strings(request.args[1])))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _answer(self, completion: Completion, stops: list[str]) -> str:
        """What follows the thought. The task's stop strings count only there."""
        if not self.think_end:
            return completion.text
        text, tokenizer = completion.text.rpartition(self.think_end)[2], self.llm.tokenizer
        if (end := tokenizer.special_ids.get(self.think_end)) in completion.tokens:  # a hidden one
            after = itertools.takewhile(lambda token: token != end, reversed(completion.tokens))
            text = tokenizer.decode(list(after)[::-1])
        return functools.reduce(lambda rest, stop: rest.partition(stop)[0], stops, text.lstrip())

    def _numbered(self, requests: list[Instance]) -> Iterator[tuple[list[int], dict[str, Any]]]:
        """The harness repeats a request unchanged, so each repeat gets the next sample number."""
        repeats = Counter[str]()
        for request in requests:
            context, settings = request.args
            options = generation_options(settings, self.max_gen_toks, self.max_length)
            options = {"seed": self.seed} | options | ({"stop": []} if self.think_end else {})
            key = json.dumps([context, options], sort_keys=True)
            room = self.max_length - options["max_tokens"]
            yield self._cut(self.tok_encode(context), room), options | {"sample": repeats[key]}
            repeats[key] += 1

    def _fit(self, context: list[int], continuation: list[int]) -> feeding.TokenPair:
        room = self.max_length + 1 - len(continuation)
        if room < 1:
            raise InputError(
                f"a continuation has {len(continuation)} tokens, "
                f"more than the context of {self.max_length}"
            )
        return self._cut(context, room), continuation

    def _cut(self, prompt: list[int], room: int) -> list[int]:
        if len(prompt) > room:
            self._cuts.append(len(prompt) - room)
            return prompt[-room:]
        return prompt or [self.prefix_token_id]

    def _warn_of_cuts(self, total: int) -> None:
        if self._cuts:
            log.warning(
                f"{len(self._cuts)} of {total} prompts do not fit in {self.max_length} tokens, "
                f"and have lost up to {max(self._cuts)} from their start"
            )
        self._cuts.clear()

    def _special_id(self, name: str, default: int) -> int:
        tokenizer = self.llm.tokenizer
        return tokenizer.special_ids.get(tokenizer.special_tokens.get(name, ""), default)


def launch(arguments: Sequence[str]) -> None:
    """Runs the harness's own command line, which reads nothing but `sys.argv`."""
    from lm_eval.__main__ import cli_evaluate

    before, sys.argv = sys.argv, ["lm-eval", *arguments]
    try:
        cli_evaluate()
    finally:
        sys.argv = before
