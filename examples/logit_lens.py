"""The logit lens: what the model would say if it stopped after each layer.

    python examples/logit_lens.py    # writes logit_lens.png, and needs matplotlib

The residual stream after every layer goes through the model's final norm and head.
"""

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxllm


def logit_lens(model, tokens):
    """The likeliest next token and its probability, each as [layers, tokens]."""
    seen = jaxllm.activations(model, [tokens], "layers.*.residual")
    streams = np.concatenate(list(seen.values()))
    probabilities = jax.nn.softmax(jaxllm.unembed(model, streams))
    return np.asarray(probabilities.argmax(-1)), np.asarray(probabilities.max(-1))


def plot(tokens, guesses, probabilities, tokenizer):
    def label(token):
        text = repr(tokenizer.decode([token], special=True))[1:-1][:12]
        return text.encode("ascii", "backslashreplace").decode()[:12].replace("$", r"\$")

    layers, length = guesses.shape
    figure = Figure(figsize=(2 + 1.1 * length, 1.5 + 0.25 * layers), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(probabilities, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
    for (layer, place), token in np.ndenumerate(guesses):
        colour = "white" if probabilities[layer, place] > 0.55 else "black"
        axes.text(place, layer, label(token), ha="center", va="center", fontsize=8, color=colour)
    axes.set_xticks(range(length), map(label, tokens))
    axes.set_yticks(range(layers))
    axes.set(xlabel="After this token", ylabel="Layer", title="The likeliest next token")
    figure.colorbar(image, label="Its probability")
    return figure


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", text="The Eiffel Tower is in the city of"):
    llm = jaxllm.load(model, context=64)
    tokens = llm.tokenizer.encode(text)
    guesses, probabilities = logit_lens(llm.model, tokens)
    for layer, (token, p) in enumerate(zip(guesses[:, -1], probabilities[:, -1], strict=True)):
        print(f"layer {layer:2}  {p:4.0%}  {llm.tokenizer.decode([token])!r}")
    plot(tokens, guesses, probabilities, llm.tokenizer).savefig("logit_lens.png", dpi=120)
    return guesses


if __name__ == "__main__":
    main()
