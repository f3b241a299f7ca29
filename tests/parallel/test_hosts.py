"""Two processes on loopback give the tokens of one."""

import json
import os
import pickle
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from jaxllm.engine.parallel import hosts
from jaxllm.engine.prompts import for_prompt
from tests.parallel import host
from tests.scripted import THINKING, scripted

ROOT = Path(__file__).resolve().parents[2]
PROMPT = "Once upon a time"


def launch(program, *arguments, hosts="localhost,localhost", **variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    options = "--port", port, "--program", shlex.join(map(str, program))
    return subprocess.run(
        list(map(str, [sys.executable, "scripts/launch", *options, hosts, *arguments])),
        cwd=ROOT,
        env=direct | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.fixture(scope="module")
def job(tiny, tmp_path_factory):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("collectives on a CPU use the host's name, which here is not on loopback")
    scratch = tmp_path_factory.mktemp("hosts")
    done = launch(
        [sys.executable, "-m", "tests.parallel.host", tiny(), scratch],
        *("generate", "-m", tiny(), "-c", 64, "--tensor-parallel", 2, "--json"),
        *("-p", PROMPT, "-n", 6, "--ignore-eos", "--prompt-cache", scratch / "cache"),
    )
    assert done.returncode == 0, done.stderr
    return done, scratch, [pickle.loads((scratch / f"host-{n}").read_bytes()) for n in range(2)]


def test_a_result_reaches_the_other_hosts_whole(load, monkeypatch):
    monkeypatch.setattr(hosts, "exchange", lambda message: [json.loads(json.dumps(message))])
    llm = load(chat_template=THINKING, context=256)
    requests = for_prompt(llm.engine.inputs, "Hi", {"chat": True, "seed": 0})
    with scripted(llm, "<think>Hm</think>Yes"):
        [output] = llm.engine.run(requests)
    [heard] = hosts.share_outputs(requests, {0: output})
    assert heard.completion() == output.completion()
    assert (heard.completion().reasoning, heard.completion().content) == ("Hm", "Yes")


def test_a_model_split_over_two_hosts_gives_the_bits_of_one(job, load):
    done, scratch, _ = job
    record = json.loads(done.stdout)  # so only one host printed, and nothing else did
    assert done.stderr.count("fingerprint") == 1
    for cache in (None, scratch / "cache"):
        llm = load()
        options = llm.recommended | {"seed": record["seed"], "max_tokens": 6, "ignore_eos": True}
        [out] = llm.generate(PROMPT, prompt_cache=cache, **options)
        assert (out.tokens, out.logprobs) == (record["tokens"], record["logprobs"])
        assert (out.fingerprint, out.cached_tokens > 0) == (record["fingerprint"], bool(cache))


def test_each_host_gets_all_the_results_of_both_replicas(job, load):
    first, second = job[2]
    assert first["results"] == second["results"] == host.results_of(load())
    assert first["seed"] == second["seed"]


def test_hosts_that_are_given_different_prompts_all_say_so(job):
    assert all("host 1 and host 0 were given different" in seen["refusal"] for seen in job[2])


def test_one_failure_stops_the_other_hosts():
    code = "import sys, time; sys.exit(3) if '1' in sys.argv else time.sleep(900)"
    done = launch([sys.executable, "-c", code], "generate")
    assert (done.returncode, done.stderr) == (3, "launch: host 1 (localhost) failed\n")


def test_arguments_reach_a_remote_host_as_typed(tmp_path):
    stand_in = tmp_path / "ssh"
    stand_in.write_text('#!/bin/sh\nshift 4\nexec sh -c "$1"\n')
    stand_in.chmod(0o755)
    prompt = 'it\'s $HOME; `and` "more"'
    done = launch(
        [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"],
        *("generate", "-p", prompt),
        hosts="me@first.invalid",
        PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
    )
    _, coordinator, *rest = json.loads(done.stdout)
    assert coordinator.startswith("first.invalid:")
    assert rest == ["--hosts", "1", "--host-index", "0", "generate", "-p", prompt]
