"""Steering: a vector that is added to the residual stream changes what the model writes about.

    python examples/steering.py

The vector is the difference between the mean streams of two sets of texts. Each request has its
own strength, and all run in one batch, with the same seed.
"""

import numpy as np

import jaxllm

SEA = [
    "The waves rolled over the reef as the tide came in.",
    "Sailors steered the ship across the open ocean.",
    "Whales and dolphins swim in the deep blue sea.",
    "We walked along the beach and listened to the surf.",
]
CITY = [
    "The traffic crawled through the streets at rush hour.",
    "Commuters rode the subway to their offices downtown.",
    "Taxis and buses wait between the tall buildings.",
    "We walked along the avenue and looked at the shops.",
]
PROMPT = "Last weekend I went out, and I saw"


def direction(llm, point):
    """From the city towards the sea."""

    def mean(texts):
        rows = [llm.tokenizer.encode(text) for text in texts]
        streams = np.asarray(jaxllm.activations(llm.model, rows, point)[point])
        # The first token's stream is far larger than the rest, whatever the text.
        return streams[:, 1:].sum((0, 1)) / sum(len(row) - 1 for row in rows)

    return mean(SEA) - mean(CITY)


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", strengths=(-1, 0, 1), max_tokens=32):
    llm = jaxllm.load(model, context=64)
    point = f"layers.{len(llm.model.layers) // 2}.residual"
    vector = direction(llm, point)
    requests = [{"prompt": PROMPT, "steer": {point: x * vector}} for x in strengths]
    results = llm.generate(requests, max_tokens=max_tokens, temperature=0.5, seed=1)
    for strength, result in zip(strengths, results, strict=True):
        print(f"{strength:+}  {PROMPT + result.text!r}")

    # As an edit in the pure functions, the last vector gives the same bits.
    edited = llm.model.with_edits({point: lambda x: x + strengths[-1] * vector})
    logprobs = jaxllm.logprobs(edited, [result.prompt_ids + result.tokens])
    print("the same bits:", logprobs[0, -len(result.tokens) :].tolist() == result.logprobs)
    return results


if __name__ == "__main__":
    main()
