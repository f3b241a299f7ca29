"""Quantized safetensors models, and the values that they hold.

Each writer takes a matrix, and gives its tensors by their endings and the float32 values that they
stand for. compressed-tensors writes and decodes its own; the others follow their descriptions.
"""

import json
import shutil
from functools import partial

import numpy as np
import safetensors.torch
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def in_words(codes, bits, places=None):
    """Packs the last axis, the first code in the lowest bits unless `places` says otherwise."""
    codes = codes.reshape(*codes.shape[:-1], -1, 32 // bits).astype(np.uint32)
    shifts = bits * np.arange(32 // bits, dtype=np.uint32)
    return (codes[..., places or slice(None)] << shifts).sum(-1, dtype=np.uint32).view(np.int32)


def _random_integers(shape, random, bits, group):
    outputs, inputs = shape
    groups = -(-inputs // group)
    codes = random.integers(2**bits, size=(inputs, outputs))
    zeros = 2 ** (bits - 1) + random.integers(-1, 2, (groups, outputs))
    zeros[0, :3] = 0, 2**bits - 1, 1
    scales = np.float16(random.uniform(0.2, 0.4, (groups, outputs)) / 2**bits)
    return codes, zeros, scales


def gptq(shape, random, bits=4, group=64, ordered=False, less_one=True):
    codes, zeros, scales = _random_integers(shape, random, bits, group)
    groups = np.arange(shape[1], dtype=np.int32) // group
    groups = random.permutation(groups) if ordered else groups
    stored = in_words(zeros, bits) - less_one * in_words(np.ones_like(zeros), bits)
    tensors = {"qweight": in_words(codes.T, bits).T, "qzeros": stored, "scales": scales}
    weights = np.float32(scales)[groups] * np.float32(codes - zeros[groups])
    return tensors | {"g_idx": groups}, weights.T


def awq(shape, random):
    codes, zeros, scales = _random_integers(shape, random, 4, 64)
    packed = partial(in_words, bits=4, places=[0, 2, 4, 6, 1, 3, 5, 7])
    weights = np.float32(scales).repeat(64, 0) * np.float32(codes - zeros.repeat(64, 0))
    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales}, weights.T


def _e4m3(numbers):
    return torch.tensor(numbers).to(torch.float8_e4m3fn)


def fp8(shape, random, block=None, scale="weight_scale_inv"):
    """Some codes are subnormal."""
    codes = _e4m3(random.standard_normal(shape) * random.choice([0.01, 90], shape))
    height, width = block or shape
    scales = np.float32(random.uniform(1e-3, 2e-3, (-(-shape[0] // height), -(-shape[1] // width))))
    spread = scales.repeat(height, 0).repeat(width, 1)[: shape[0], : shape[1]]
    if block:
        return {"weight": codes, scale: scales}, codes.float().numpy() * spread
    tensors = {"weight": codes, scale: scales.reshape(()), "input_scale": np.float32(1)}
    return tensors, codes.float().numpy() * spread


def modelopt_nvfp4(shape, random):
    codes = random.integers(16, size=shape, dtype=np.uint8)
    scales, factor = _e4m3(random.uniform(0, 448, (shape[0], shape[1] // 16))), np.float32(1.3e-4)
    tensors = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales}
    tensors |= {"weight_scale_2": factor, "input_scale": np.float32(1)}
    return tensors, E2M1[codes] * (scales.float().numpy() * factor).repeat(16, 1)


def compressed(shape, random, layout, ordered=False, **weights):
    args, (outputs, inputs) = QuantizationArgs(**weights), shape
    height, width = args.block_structure or (1, args.group_size or inputs)
    grid = (1,) if args.strategy == "tensor" else (-(-outputs // height), -(-inputs // width))
    largest = {("float", 8): 448, ("float", 4): 6}.get((args.type, args.num_bits))
    scales = random.uniform(0.15, 0.25, grid) / (largest or 2 ** (args.num_bits - 1))
    state = {"weight": torch.tensor(0.08 * random.standard_normal(shape, np.float32))}
    state["weight_scale"] = torch.tensor(scales).bfloat16().float()
    if not args.symmetric:
        state["weight_zero_point"] = torch.tensor(random.integers(-2, 3, grid), dtype=torch.int8)
    if layout == "nvfp4-pack-quantized":
        state["weight_global_scale"] = torch.tensor([7001.3])
        state["weight_scale"] = _e4m3(scales * 7001.3).float()
    if layout == "mxfp4-pack-quantized":
        state["weight_scale"] = torch.tensor(2.0 ** random.integers(-6, -4, grid)).float()
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(layout)
    tensors = compressor.compress(state, scheme)
    if layout == "nvfp4-pack-quantized":  # its own `decompress` goes on to round to bfloat16
        codes = unpack_fp4_from_uint8(tensors["weight_packed"], *shape, dtype=torch.float32)
        factors = tensors["weight_scale"].float(), None, args
        return tensors, dequantize(
            codes, *factors, global_scale=state["weight_global_scale"]
        ).numpy()
    decoded = compressor.decompress(tensors, scheme)["weight"].float().numpy()
    if tensors["weight_scale"].dtype == torch.float32:
        tensors["weight_scale"] = tensors["weight_scale"].bfloat16()
    if ordered:  # as earlier releases of it saved activation order: the same columns, shuffled
        order, words = random.permutation(inputs), tensors["weight_packed"].numpy()
        codes = (words[..., None] >> np.arange(0, 32, 4) & 15).reshape(shape)
        tensors["weight_packed"], decoded = in_words(codes[:, order], 4), decoded[:, order]
        tensors["weight_g_idx"] = np.int32(order // width)
    return tensors, decoded


def _compressed(kind, layout, ordered=False, **weights):
    layout, groups = f"{layout}-quantized", {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return kind, config, partial(compressed, layout=layout, ordered=ordered, **weights)


def _gptq(kind, config, **settings):
    return (
        kind,
        {"quant_method": "gptq", "bits": 4, "group_size": 64} | config,
        partial(gptq, **settings),
    )


_GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 64}
_FP8, _FP4 = ({"num_bits": bits, "type": "float"} for bits in (8, 4))
# The kind that rows of 128 take, the quantization_config, and the writer.
SCHEMES = {
    "awq": ("uint4_g64", {"quant_method": "awq", "group_size": 64, "version": "GEMM"}, awq),
    "gptq": _gptq("uint4_g64", {}),
    "gptq ordered": _gptq("uint4_g64+order", {"desc_act": True}, ordered=True),
    "gptq v2": _gptq("uint4_g64", {"checkpoint_format": "gptq_v2"}, less_one=False),
    "gptq short last group": _gptq("uint4_g128", {"group_size": 128}, group=128),
    "gptq 8 bits": _gptq("int8_g64+order", {"bits": 8, "desc_act": True}, bits=8, ordered=True),
    "fp8 blocks": ("fp8_g128", {"quant_method": "fp8"}, partial(fp8, block=(128, 128))),
    "fp8 tensors": ("fp8_g128", {"quant_method": "fp8", "activation_scheme": "static"}, fp8),
    "modelopt fp8": ("fp8_g128", {"quant_algo": "FP8"}, partial(fp8, scale="weight_scale")),
    "modelopt nvfp4": ("nvfp4_g128", {"quant_algo": "NVFP4"}, modelopt_nvfp4),
    "w4": _compressed("int4_g64", "pack", **_GROUPS),
    "w4 ordered": _compressed("int4_g64+order", "pack", ordered=True, **_GROUPS),
    "w4 with zeros": _compressed(
        "uint4_g32", "pack", **_GROUPS | {"group_size": 32}, symmetric=False
    ),
    "w4 channels": _compressed("int4_g128", "pack", num_bits=4, strategy="channel"),
    "w8 packed": _compressed("int8_g64", "pack", **_GROUPS | {"num_bits": 8}, symmetric=False),
    "w8 channels": _compressed("int8_g128", "int", num_bits=8, strategy="channel"),
    "w8 with zeros": _compressed("int8_g128", "int", strategy="channel", symmetric=False),
    "w8 float channels": _compressed("fp8_g128", "float", **_FP8, strategy="channel"),
    "w8 float tensors": _compressed("fp8_g128", "float", **_FP8, strategy="tensor"),
    "w8 float blocks": _compressed(
        "fp8_g64", "float", **_FP8, strategy="block", block_structure=[48, 64]
    ),
    "nvfp4": _compressed(
        "nvfp4div_g128", "nvfp4-pack", **_FP4, strategy="tensor_group", group_size=16
    ),
    "mxfp4": _compressed(
        "mxfp4", "mxfp4-pack", **_FP4, strategy="group", group_size=32, scale_dtype="torch.uint8"
    ),
}


def save(tensors, source, folder, **config):
    shutil.copytree(source, folder)
    own = {k: x if torch.is_tensor(x) else torch.tensor(np.array(x)) for k, x in tensors.items()}
    contiguous = {name: tensor.contiguous() for name, tensor in own.items()}
    safetensors.torch.save_file(contiguous, folder / "model.safetensors")
    given = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(given | config))
    return folder


def write_twins(source, parent, scheme, edit=lambda tensors: None):
    """Two folders: `source` with its layers in the scheme, and the same values as float32."""
    (_, config, write), random = SCHEMES[scheme], np.random.default_rng(0)
    plain = safetensors.torch.load_file(source / "model.safetensors")
    quantized = dict(plain)
    for name in sorted(plain):
        if "layers." in name and plain[name].ndim == 2 and not name.endswith(".gate.weight"):
            parts, plain[name] = write(tuple(quantized.pop(name).shape), random)
            quantized |= {name.removesuffix("weight") + key: x for key, x in parts.items()}
    edit(quantized)
    folder = save(quantized, source, parent / "quantized", quantization_config=config)
    return folder, save(plain, source, parent / "plain")
