"""A family from outside the package. Each layer averages, or attends with heads of its own size."""

from jaxllm.models.config import Layer
from jaxllm.models.families.common import decoder, mlp
from jaxllm.models.families.family import HUGGING_FACE, Family, register
from jaxllm.models.layers.attention import Attention
from tests.core.toy_mixer import Average

WINDOWS = {16: 8}  # by head size


def config(settings, context):
    mixers = [
        Attention(2, 2, size, size**-0.5, window=WINDOWS.get(size)) if size else Average(48)
        for size in settings.items("head_sizes")
    ]
    return decoder(settings, [Layer(mixer, mlp(settings)) for mixer in mixers])


NAMES = HUGGING_FACE.also({"mix.in_proj": "input", "mix.decay": "decay", "mix.out_proj": "output"})
register(Family("toy", config, {"max_position_embeddings": 64}, NAMES))
