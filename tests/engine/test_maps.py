import sys

import pytest

from jaxllm.engine.runner import maps
from tests.support import outcome


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory maps is Linux's")
def test_ever_new_transforms_do_not_use_up_the_memory_maps(llm, monkeypatch, tmp_path):
    def run(banned):
        def transform(logits, _):
            return logits.at[banned].set(-100.0)

        [done] = llm.generate([5, 6], max_tokens=4, seed=1, transform=transform)
        return outcome(done)

    first, limit = run(0), maps.count_maps() + 2000
    (tmp_path / "limit").write_text(f"{limit}\n")
    monkeypatch.setattr(maps, "_LIMIT", tmp_path / "limit")
    for banned in range(1, 5):  # each takes most of a thousand
        assert run(banned) == first
        assert maps.count_maps() < limit
