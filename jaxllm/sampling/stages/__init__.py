"""The stages that a request may choose and order. Each module has a `STAGE`."""

import importlib

_IN_DEFAULT_ORDER = (
    *("penalties", "dry", "top_n_sigma", "top_k", "typical", "top_p", "min_p", "xtc"),
    "temperature",
)
STAGES = [importlib.import_module(f"{__name__}.{name}").STAGE for name in _IN_DEFAULT_ORDER]
