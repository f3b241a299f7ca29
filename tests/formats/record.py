"""What `data/released.json` holds. It and the prompt cache were made by release 0.1.0."""

import numpy as np
import xxhash

import jaxllm

PROMPT = "Once upon a time"


def load(path, **arguments):
    return jaxllm.load(path, context=64, slots=1, backend="cpu", progress=False, **arguments)


def logits(llm):
    _, out = jaxllm.prefill(
        llm.model, llm.model.new_cache(), list(range(3, 51, 3)), all_logits=True
    )
    return np.asarray(out.check().logits)


def bits(llm):
    return f"{llm.fingerprint} {xxhash.xxh3_64_hexdigest(logits(llm).tobytes())}"
