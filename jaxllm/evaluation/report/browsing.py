"""The items with their prompts and outputs, as the page's script reads them."""

from typing import Any

from jaxllm.evaluation.report.results import Results
from jaxllm.evaluation.rows import as_text


def browsable(results: Results) -> dict[str, Any]:
    """A prompt is stored once for its item, however many samples it has."""
    metric, items = results.metric, dict[str, dict[str, Any]]()
    for place, result in enumerate(results):
        means = result.by_item.get(metric.name, {})
        for sample in result.samples:
            if sample.id not in items:
                items[sample.id] = {
                    "id": sample.id,
                    "title": result.titles[sample.id][:300],
                    "columns": {name: as_text(name, x) for name, x in sample.columns.items()},
                    "expected": sample.expected,
                    "prompts": [],
                    "means": [None] * len(results),
                    "samples": [],
                }
            item = items[sample.id]
            if sample.prompt not in item["prompts"]:
                item["prompts"].append(sample.prompt)
            item["means"][place] = means.get(sample.id)
            item["samples"].append(
                {
                    "run": place,
                    "seed": str(sample.seed),  # too large for JavaScript's numbers
                    "sample": sample.sample,
                    "prompt": item["prompts"].index(sample.prompt),
                    "output": sample.output,
                    "thought": sample.reasoning,
                    "answer": sample.answer,
                    "scores": sample.scores,
                    "cut": sample.finish_reason == "length",
                }
            )
    return {
        "runs": results.labels,
        "metric": {"name": metric.name, "share": metric.is_share, "decimals": metric.decimals},
        "items": list(items.values()),
    }
