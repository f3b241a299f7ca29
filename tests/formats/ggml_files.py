"""GGUF files of random blocks. Recorded digests depend on these very bytes."""

import functools
import zlib

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from tests.checkpoints.gguf_writer import finish

# Each type, the kind that holds it, and the most memory that it may take for each byte of the file.
TYPES = {
    **{x: (x.lower(), 1) for x in ("Q8_0", "Q4_0", "Q5_0", "Q4_1", "Q5_1", "Q2_K", "Q6_K")},
    **{x: (x.lower(), 1) for x in ("IQ4_NL", "MXFP4")},
    **{x: (x.lower(), 1.04) for x in ("Q3_K", "Q4_K", "Q5_K", "IQ4_XS")},
    "NVFP4": ("nvfp4_g128", 1.06),
    "IQ3_S": ("iq3_s", 1.26),
    "IQ3_XXS": ("iq3_xxs", 1.43),
    "IQ2_S": ("iq2", 1.42),
    "IQ2_XS": ("iq2", 1.57),
    "IQ2_XXS": ("iq2", 1.76),
    "IQ1_M": ("iq1", 2.08),
    "IQ1_S": ("iq1", 2.33),
    "TQ2_0": ("q2_k", 1.28),
    "TQ1_0": ("q2_k", 1.56),
}
_WIDTH = 256


@functools.cache
def _pool(name, least, most):
    """Random bytes, of which those blocks are kept whose largest value is in a range."""
    kind = gguf.GGMLQuantizationType[name]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.RandomState(0).randint(256, size=(2**20 // block, size), dtype=np.uint8)
    if name.startswith("TQ"):
        blocks[:, -1] &= 0x7F  # the factor is a magnitude
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(least <= peaks) & (peaks <= most)], block


def random_blocks(name, shape, seed=0, least=0.0, most=1e38):
    pool, block = _pool(name, least, most)
    picks = np.random.RandomState(seed).randint(len(pool), size=(*shape[:-1], shape[-1] // block))
    return pool[picks].reshape(*shape[:-1], -1)


def write_model(path, name, experts=0, edit=None):
    """A Llama of one layer, with every matrix in the type `name`."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(128)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = [*sorted(ByteLevel.alphabet()), "ab", "<s>"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([1] * 257 + [3])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(257)
    writer.add_eos_token_id(257)

    outputs = {"token_embd": (len(tokens),), "blk.0.attn_k": (128,), "blk.0.attn_v": (128,)}
    outputs |= {"blk.0.attn_q": (_WIDTH,), "blk.0.attn_output": (_WIDTH,)}
    for role in "gate", "up", "down":
        stack, ending = ((experts,), "_exps") if experts else ((), "")
        outputs[f"blk.0.ffn_{role}{ending}"] = *stack, _WIDTH
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
        outputs["blk.0.ffn_gate_inp"] = (experts,)
    for stem, rows in outputs.items():
        blocks = random_blocks(name, (*rows, _WIDTH), zlib.crc32(stem.encode()), 0.03, 0.5)
        writer.add_tensor(f"{stem}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[name])
    for stem in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
        writer.add_tensor(f"{stem}.weight", np.ones(_WIDTH, np.float32))
    if edit:
        edit(writer)
    finish(writer)
    return path
