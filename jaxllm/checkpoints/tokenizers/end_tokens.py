"""The tokens that end a text, known by their spelling, for files that do not list them all."""

from collections.abc import Container

DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>")
# Ends only as control tokens: "</s>" is an HTML tag to Qwen and Gemma.
CONTROL_ENDS = ("</s>", "<eos>")

_TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
# Where a token of a format is present, that format's ends take the place of the usual ones.
_OWN_ENDS = {
    "<|return|>": ("<|return|>", "<|call|>"),  # in gpt-oss, "<|end|>" only closes a channel
    "<turn|>": ("<turn|>", "<|tool_response>"),  # Gemma 4
}


def turn_ends(known: Container[str]) -> list[str]:
    """The ends of a turn that occur in a vocabulary or a chat template.

    Many chat models list only the end of a document, and would write on past the end of their turn.
    """
    ends = next((ends for sign, ends in _OWN_ENDS.items() if sign in known), _TURN_ENDS)
    return [end for end in ends if end in known]
