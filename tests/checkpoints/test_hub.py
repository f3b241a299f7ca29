"""The real hub client against a hub on the loopback interface."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download

from jaxllm.checkpoints import open_checkpoint, open_tokenizer
from tests.checkpoints.gguf_writer import write_gguf
from tests.checkpoints.helpers import assert_same_model, edit_json, refused

FAILURES = {
    "gated": (403, "GatedRepo"),
    "unknown": (404, "RepoNotFound"),
    "forbidden": (403, None),
    "mirrored": (404, None),
}


class Server(ThreadingHTTPServer):
    busy = False  # whether someone pushes a commit before each request

    def commit_of(self, revision):
        if revision in ("main", "v2"):
            state = f"{revision} {len(self.requests) if self.busy else 0}"
            return hashlib.sha1(state.encode()).hexdigest()
        return revision if len(revision) == 40 else None


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, name, _, revision, file = self.path.split("/", 5)
        self.server.requests.append(file)
        path, body = self.server.folder / file, b""
        status, code = FAILURES.get(name, (404, "EntryNotFound"))
        commit = self.server.commit_of(revision)
        if not commit:
            code = "RevisionNotFound"
        elif name not in FAILURES and path.exists():
            status, code, body = 200, None, path.read_bytes()
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", commit or "")
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        if "/resolve/" in self.path:
            self.do_HEAD()
        else:
            self.send_error(404)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with Server(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = folder, []
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["org/tiny", "org/tiny@v2"])
def test_a_model_downloads_once(hub, name, capfd):
    checkpoint = open_checkpoint(name, progress=False)
    assert_same_model(checkpoint, open_checkpoint(hub.folder))
    assert checkpoint.tokenizer.chat_template
    assert not capfd.readouterr().err
    hub.requests.clear()
    assert_same_model(open_checkpoint(name), checkpoint)
    assert not hub.requests


def test_a_tokenizer_downloads_no_weights(hub):
    assert open_tokenizer("org/tiny").vocab_size == 320
    assert not [file for file in hub.requests if "safetensors" in file]
    assert_same_model(open_checkpoint("org/tiny"), open_checkpoint(hub.folder))


def test_an_unsupported_model_is_refused_before_its_weights_download(hub):
    edit_json(hub.folder / "config.json", model_type="mamba")
    with refused("unsupported architecture 'mamba'"):
        open_checkpoint("org/tiny")
    assert set(hub.requests) == {"config.json"}


def test_shards_download_by_their_index(hub, saved):
    (hub.folder / "model.safetensors").rename(hub.folder / "part.safetensors")
    (hub.folder / "model.safetensors.index.json").write_text(
        '{"weight_map": {"lm_head.weight": "part.safetensors"}}'
    )
    assert_same_model(open_checkpoint("org/tiny"), open_checkpoint(saved("llama")))


def test_a_branch_that_moves_during_a_download_gives_one_commit(hub):
    (hub.folder / "f32").mkdir()
    first = write_gguf(hub.folder, hub.folder / "f32" / "tiny.gguf", "f32", split_tensors=8)
    hub.busy = True
    for name in ("org/tiny", f"org/tiny/f32/{first.name}"):
        assert_same_model(open_checkpoint(name), open_checkpoint(hub.folder))


def test_a_processors_chat_template_is_downloaded(hub):
    (hub.folder / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(hub.folder / "tokenizer_config.json", without=["chat_template"])
    (hub.folder / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert open_tokenizer("org/tiny").chat_template == "{{ messages }}"


def test_settings_that_another_program_left_out_are_fetched(hub, monkeypatch, caplog):
    for file in ("config.json", "tokenizer.json"):
        hf_hub_download("org/tiny", file)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert not open_tokenizer("org/tiny").chat_template
    assert "cannot fetch tokenizer_config.json" in caplog.text
    assert open_tokenizer("org/tiny").chat_template == open_tokenizer(hub.folder).chat_template


def test_settings_that_the_hub_lacks_are_asked_for_once(hub):
    (hub.folder / "tokenizer_config.json").unlink()
    open_tokenizer("org/tiny")
    hub.requests.clear()
    open_tokenizer("org/tiny")
    assert not hub.requests


def test_a_split_gguf_downloads_whole(hub):
    first = write_gguf(hub.folder, hub.folder / "tiny.gguf", "f32", split_tensors=8)
    assert_same_model(open_checkpoint(f"org/tiny/{first.name}"), open_checkpoint(hub.folder))
    hub.requests.clear()
    open_checkpoint(f"org/tiny/{first.name}")
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/gated", "org/gated is gated"),
        ("org/unknown", "not a file, a folder or a hub model"),
        ("org/mirrored", "not a file, a folder or a hub model"),
        ("org/forbidden", "refused access"),
        ("org/tiny@v9", "no revision v9"),
        ("org/tiny/absent.gguf", "no absent.gguf"),
    ],
)
def test_each_failure_names_its_cause(hub, name, message):
    with refused(message):
        open_checkpoint(name)


def test_an_unreachable_hub_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused("cannot reach the hub, and org/tiny is not cached"):
        open_checkpoint("org/tiny")
