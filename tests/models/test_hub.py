"""Downloads through the hub's own client, from a hub on loopback that fails as told."""

import collections
import errno
import hashlib
import http.server
import json
import os
import shutil
import threading

import huggingface_hub
import pytest

from nebulajax import ConfigError
from nebulajax.models.loading import folder as folders
from nebulajax.models.loading import hub as asking
from nebulajax.models.loading.checkpoint import open_checkpoint
from tests.support import hf

COMMIT = "c" * 40
ALWAYS = 10**6


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.respond()

    def do_GET(self):
        self.wfile.write(self.respond())

    def respond(self):
        hub, path = self.server, self.path.partition("?")[0]
        name = "listing" if path.startswith("/api/") else path.rpartition("/")[2]
        hub.asked.append(path)
        status, body, code = 200, b"", ""
        if hub.failures[name] or hub.failures["everything"]:
            status, code = hub.status, hub.code
            hub.failures[name] = max(hub.failures[name] - 1, 0)
        elif name == "listing":
            sizes = {file.name: file.stat().st_size for file in hub.folder.iterdir()}
            listed = [{"type": "file", "path": n, "size": sizes[n], "oid": "0"} for n in sizes]
            body = json.dumps(listed).encode()
        elif (hub.folder / name).exists():
            body = (hub.folder / name).read_bytes()
        else:
            status, code = 404, "EntryNotFound"
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", code)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(qwen, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = shutil.copytree(qwen, tmp_path / "hub")
        hf.edit_json(server.folder / "generation_config.json", eos_token_id=[3])
        server.asked, server.failures = [], collections.Counter()
        server.status, server.code = 503, ""
        url = f"http://127.0.0.1:{server.server_port}"
        api = huggingface_hub.HfApi(endpoint=url, token=False)
        monkeypatch.setattr("huggingface_hub.list_repo_files", api.list_repo_files)
        monkeypatch.setattr("huggingface_hub.hf_hub_download", api.hf_hub_download)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "ours"))
        monkeypatch.setattr("time.sleep", lambda _: None)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def open_afresh(name="some/model"):
    """As another process would."""
    folders._snapshots.clear()  # noqa: SLF001
    folders._listing_of.cache_clear()  # noqa: SLF001
    return open_checkpoint(name)


def assert_whole(checkpoint):
    assert checkpoint.tokenizer.loaded.chat_template and checkpoint.eos_token_ids == {3, 257}


FILES = ["config.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"]


@pytest.mark.parametrize("name", [*FILES, "listing", "model.safetensors"])
def test_a_hiccup_is_retried_and_a_lasting_failure_is_an_error(hub, name):
    hub.failures[name] = ALWAYS
    for _ in range(2):  # The second finds the other files cached.
        with pytest.raises(ConfigError, match="kept answering 503"):
            open_afresh()
    hub.failures[name] = 2
    assert_whole(open_afresh())


def test_only_the_files_of_one_commit_that_are_needed_are_fetched(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "part.safetensors")
    index = '{"weight_map": {"a": "part.safetensors"}}'
    (hub.folder / "model.safetensors.index.json").write_text(index)
    (hub.folder / "pytorch_model.bin").write_text("Not wanted")
    fetched = open_afresh().folder
    assert set(os.listdir(hub.folder)) - set(os.listdir(fetched)) == {"pytorch_model.bin"}
    assert {path.rpartition("/")[2] for path in hub.asked if COMMIT not in path} == {"config.json"}


def test_a_cached_model_opens_while_the_hub_is_down(hub, tmp_path):
    open_afresh()
    hub.failures["everything"] = ALWAYS
    assert_whole(open_afresh())
    shutil.rmtree(tmp_path / "ours")  # As if another program had cached it.
    assert_whole(checkpoint := open_afresh())
    (checkpoint.folder / "generation_config.json").unlink()
    with pytest.raises(ConfigError, match=r"generation_config\.json.*503"):
        open_afresh()


def test_only_a_404_means_that_a_file_is_absent(hub):
    hub.failures["generation_config.json"], hub.status, hub.code = ALWAYS, 404, "EntryNotFound"
    assert open_afresh().eos_token_ids == {257}


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "", "403; accept the model's terms"),
        (404, "RevisionNotFound", "no such revision"),
        (404, "EntryNotFound", "no config.json"),
    ],
)
def test_a_refusal_names_its_true_cause(hub, status, code, message):
    hub.failures["everything"], hub.status, hub.code = ALWAYS, status, code
    with pytest.raises(ConfigError, match=message):
        open_afresh("some/model@v2")
    assert "/v2/" in hub.asked[0]


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "cannot write to .*No space left"),
        (RuntimeError("I/O: Read-only file system (os error 30)"), "Read-only.*HF_HOME"),
        (ConnectionError("peer closed connection"), "check the name and the connection"),
    ],
)
def test_another_failure_is_a_short_message(monkeypatch, cause, message):
    def download():
        raise huggingface_hub.errors.LocalEntryNotFoundError("Not here") from cause

    monkeypatch.setattr(asking, "RETRY_WAITS_S", (0,))
    with pytest.raises(ConfigError, match=message):
        asking.ask_hub(download)
