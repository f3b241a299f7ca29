"""POST /v1/embeddings"""

import base64

from jaxllm.models.points import FINAL_NORM
from jaxllm.options import variant_settings
from jaxllm.server.fields import Fields
from jaxllm.server.options import blaming_option, given
from jaxllm.server.refusal import blaming
from jaxllm.server.replies import Answer, Json
from jaxllm.server.service import Service


class EmbeddingAnswer(Answer):
    def __init__(self, service: Service, body: Fields) -> None:
        super().__init__(service, body)
        body.refuse_any("stream")
        inputs, size = service.inputs, service.inputs.config.hidden_size
        if body.get("dimensions", object, size) != size:
            body.refuse("dimensions", f"can only be {size}, the model's hidden size")
        self._format = body.one_of("encoding_format", ("float", "base64"), "float")
        self._normalize = body.get("normalize", bool, True)
        pooling, point = body.get("pooling", str, "mean"), body.get("point", str, FINAL_NORM)
        variant = variant_settings(vars(service.options(body, given(body, steer="steer"))))
        with blaming_option([]):
            inputs.embed([0], pooling, point, **variant)  # a fault here is not the input's
        prompts, texts = service.prompts(body, "input"), body.values["input"]
        if "" in (texts if isinstance(texts, list) else [texts]):  # though it has a start token
            body.refuse("input", "holds an empty text")
        if len(prompts) > service.worker.capacity:
            body.refuse("input", f"holds more than {service.worker.capacity} texts")
        with blaming("input"):
            self.requests = [inputs.embed(x, pooling, point, **variant) for x in prompts]

    def whole(self, slots: dict[int, int]) -> Json:
        data = []
        for index, output in enumerate(self.outputs):
            vector = output.embedding(self._normalize).astype("<f4")
            packed = self._format == "base64"
            embedding = base64.b64encode(vector.tobytes()).decode() if packed else vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        tokens = sum(len(request.tokens) for request in self.requests)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        source = {name: x for name, x in self.provenance().items() if name != "seed"}
        return {"object": "list", "data": data, "usage": usage, **source}
