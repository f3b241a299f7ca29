"""What each of two hosts runs: the command that it is given, then calls to the library."""

import pickle
import sys
from pathlib import Path

import jax

import jaxllm
from jaxllm import cli
from tests.parallel import jobs


def results_of(llm):
    outs = llm.generate(jobs.PROMPTS, seed=3, max_tokens=1, stop=list("aeiou"))
    scores = llm.score([([token] * 9, [7]) for token in (8, 9)])
    return [(*jobs.outcome(out), out.stop_string) for out in outs], [x.logprobs for x in scores]


if __name__ == "__main__":
    folder, scratch, *arguments = sys.argv[1:]
    jobs.be_thrifty()
    assert cli.run(arguments) == 0
    host = jax.process_index()
    llm = jobs.load(folder, data_parallel=2)
    seen = {
        "results": results_of(llm),
        "seed": llm.generate(jobs.PROMPTS[2][::-1], max_tokens=0)[0].seed,
    }
    try:
        llm.generate([5 + host], max_tokens=1)
    except jaxllm.InputError as error:
        seen["refusal"] = str(error)
    Path(scratch, f"host-{host}").write_bytes(pickle.dumps(seen))
