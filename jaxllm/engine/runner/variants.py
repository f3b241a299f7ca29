"""The model as one step needs it: each row with its request's adapter and steering vectors.

Both are data, so other requests compile nothing. A step in which no request has either runs the
plain model's own programs.
"""

from collections.abc import Mapping

import numpy as np

from jaxllm.engine.scheduler.plan import Scheduled
from jaxllm.models import points
from jaxllm.models.adapters import Adapter, attach_stacks, stacked
from jaxllm.models.edits import Addition, Edits
from jaxllm.models.model import Model
from jaxllm.options.steering import Steering
from jaxllm.steps import bucket

_FEWEST_VECTORS = 16  # that a step has room for, so that most steps share one shape


class Variants:
    def __init__(self, model: Model, adapters: Mapping[str, Adapter], rows: int) -> None:
        self.plain, self._names, self._rows = model, list(adapters), rows
        self._adapted = attach_stacks(model, stacked(model.kernels, list(adapters.values())))
        self._last: tuple[dict[int, str], Model] = {}, model

    def model_for(self, scheduled: list[Scheduled]) -> Model:
        requests = {each.sequence.row: each.sequence.request for each in scheduled}
        variants = {row: x.variant for row, x in requests.items() if x.variant}
        if variants != self._last[0]:
            options = {row: requests[row].options for row in variants}
            model = self.with_adapters({row: x.lora for row, x in options.items() if x.lora})
            edits = self._additions({row: x.steer for row, x in options.items() if x.steer})
            self._last = variants, model.replace(edits=edits) if edits else model
        return self._last[1]

    def with_adapters(self, names: dict[int, str]) -> Model:
        if not names:
            return self.plain
        numbers = np.full(self._rows, -1, np.int32)
        numbers[list(names)] = [self._names.index(name) for name in names.values()]
        return self._adapted.replace(adapters=self.plain.kernels.put(numbers))

    def _additions(self, steerings: dict[int, Steering]) -> Edits:
        """At the same point of every layer, so that a sweep over the layers compiles once."""
        if not steerings:
            return {}
        config, put = self.plain.config, self.plain.kernels.put
        kinds = {points.kind_of(name) for own in steerings.values() for name in own}
        names = [name for name in points.listed(config) if points.kind_of(name) in kinds]
        which = {name: np.zeros(self._rows, np.int32) for name in names}
        numbers = {np.zeros(config.hidden_size, np.float32).tobytes(): 0}  # by each vector's bytes
        for row, own in steerings.items():
            for name, vector in own.items():
                which[name][row] = numbers.setdefault(vector.tobytes(), len(numbers))
        table = np.frombuffer(b"".join(numbers), np.float32).reshape(len(numbers), -1)
        spare = bucket(max(len(table), _FEWEST_VECTORS)) - len(table)
        vectors = put(np.pad(table, [(0, spare), (0, 0)]))
        return {name: (Addition(vectors, put(rows)),) for name, rows in which.items()}
