"""The names that people know a GGUF model by, against stand-ins for the hub and for Ollama."""

import hashlib
import json
import types
from pathlib import Path

import httpx
import numpy as np
import pytest
from huggingface_hub.errors import RemoteEntryNotFoundError

from nebulajax import ConfigError
from nebulajax.models.loading import folder, gguf_names
from nebulajax.models.loading.checkpoint import open_checkpoint
from tests.support import hf
from tests.support.gguf_files import WIDE, Type, write


@pytest.fixture(scope="module")
def model():
    return hf.random_model("qwen3", **WIDE)


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    return write(model, tmp_path_factory.mktemp("gguf") / "m.gguf", lambda name: Type.Q4_0)


def refusal(name):
    with pytest.raises(ConfigError) as caught:
        open_checkpoint(name)
    return str(caught.value)


@pytest.fixture
def hub(file, tmp_path, monkeypatch):
    """Every GGUF file in `names` is `file`, unless `others` has it."""
    state = types.SimpleNamespace(names=[], others={}, downloads=[], is_down=False)

    def listing(repo, revision):
        if state.is_down:
            raise httpx.ConnectError("no network")
        return state.names

    def download(repo, name, revision, **_):
        if name not in listing(repo, revision):
            response = httpx.Response(404, request=httpx.Request("GET", "http://127.0.0.1"))
            raise RemoteEntryNotFoundError("absent", response=response)
        if name == "config.json":
            return str(tmp_path / "commit" / name)
        state.downloads.append((repo, name, revision))
        return str(state.others.get(name, file))

    def in_place(path, **_):
        return state.others.get(Path(path).name, file).open("rb")

    monkeypatch.setattr("huggingface_hub.list_repo_files", listing)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr(
        "huggingface_hub.HfFileSystem", lambda: types.SimpleNamespace(open=in_place)
    )
    monkeypatch.setattr("nebulajax.models.loading.hub.RETRY_WAITS_S", (0, 0))
    monkeypatch.setattr("nebulajax.caches.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(folder, "_snapshots", {})
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "no ollama"))
    gguf_names._on_hub.cache_clear()  # noqa: SLF001
    return state


@pytest.mark.parametrize(
    ("name", "chosen", "revision"),
    [
        ("some/repo:q8_0", "m-Q8_0.gguf", None),
        ("some/repo:Q4_K_M@v2", "m-Q4_K_M.gguf", "v2"),
        ("some/repo:UD-Q4_K_M", "m-UD-Q4_K_M.gguf", None),
        ("some/repo", "m-Q4_K_M.gguf", None),
        ("some/repo:latest", "m-Q4_K_M.gguf", None),
        ("hf.co/some/repo", "m-Q4_K_M.gguf", None),
        ("hf.co/some/repo:Q8_0", "m-Q8_0.gguf", None),
        ("huggingface.co/some/repo:Q8_0@v2", "m-Q8_0.gguf", "v2"),
        ("https://huggingface.co/some/repo/tree/main", "m-Q4_K_M.gguf", None),
        ("https://huggingface.co/some/repo/blob/v2/big/m-F16.gguf", "big/m-F16.gguf", "v2"),
        ("https://hf.co/some/repo/resolve/main/m-Q8_0.gguf?download=true", "m-Q8_0.gguf", None),
    ],
)
@pytest.mark.parametrize("others", [[], ["config.json"]])
def test_a_pasted_name_finds_its_file(hub, name, chosen, revision, others, caplog):
    hub.names = ["README.md", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q8_0.gguf", "big/m-F16.gguf"]
    hub.names += ["mmproj-Q8_0.gguf", "dflash-m-Q8_0.gguf", "m-Q8_0-00001-of-00002.gguf", *others]
    assert open_checkpoint(name).weights.format == "gguf"
    assert hub.downloads == [("some/repo", chosen, revision)]
    names_a_type = "Q" in name or "q8" in name or "F16" in name
    assert (f"Chose {chosen}" in caplog.text) != names_a_type


def test_a_repository_with_no_q4_k_m_gives_its_nearest_or_lists_what_it_has(hub):
    hub.names = ["m-F16.gguf", "m-mxfp4.gguf"]
    open_checkpoint("one/repo")
    hub.names = ["m-F16.gguf"]
    open_checkpoint("another/repo")
    assert [name for _, name, _ in hub.downloads] == ["m-mxfp4.gguf", "m-F16.gguf"]
    hub.names = ["m-F16.gguf", "m-IQ1_S.gguf"]
    assert "It has m-F16, m-IQ1_S" in refusal("third/repo")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"tensors": {"x": (np.zeros((1, 36), "u1"), Type.NVFP4)}}, "NVFP4 tensors"),
        ({"metadata": {"general.architecture": "mamba"}}, "architecture mamba"),
        ({"metadata": {"tokenizer.ggml.pre": "viking"}}, "viking"),
    ],
)
def test_a_hubs_file_is_refused_by_its_header_before_it_is_downloaded(
    hub, model, tmp_path, changes, named
):
    hub.names = ["m-Q4_K_M.gguf"]
    hub.others = {"m-Q4_K_M.gguf": write(model, tmp_path / "m.gguf", **changes)}
    assert named in refusal("some/repo") and not hub.downloads


def test_random_weights_need_only_the_header(hub):
    hub.names = ["m-Q4_0.gguf"]
    assert open_checkpoint("some/repo:Q4_0", dummy=True).weights.schemes and not hub.downloads


@pytest.mark.parametrize("name", ["some/repo:m", "some/repo"])
def test_a_cached_file_serves_while_the_hub_is_down(hub, file, monkeypatch, name):
    hub.is_down = True
    assert "ConnectError" in refusal(name)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda repo, **_: str(file.parent))
    assert open_checkpoint(name).weights == open_checkpoint(str(file)).weights


@pytest.fixture
def pull(tmp_path, monkeypatch):
    """Stores a model as Ollama does."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()

    def store(path, **contents):
        layers = []
        for kind, content in contents.items():
            digest = hashlib.sha256(content).hexdigest()
            (tmp_path / "blobs" / f"sha256-{digest}").write_bytes(content)
            media_type = f"application/vnd.ollama.image.{kind}"
            layers.append({"mediaType": media_type, "digest": f"sha256:{digest}"})
        manifest = tmp_path / "manifests" / path
        manifest.parent.mkdir(parents=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
        return manifest

    return store


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("qwen3", "registry.ollama.ai/library/qwen3/latest"),
        ("qwen3:0.6b-Q4_K_M", "registry.ollama.ai/library/qwen3/0.6b-q4_K_M"),
        ("someone/qwen3:latest", "registry.ollama.ai/someone/qwen3/latest"),
        ("hf.co/some/repo-GGUF:Q4_K_M", "hf.co/some/repo-GGUF/Q4_K_M"),
    ],
)
def test_ollamas_model_is_read_where_it_lies(pull, file, tmp_path, name, path, caplog):
    params = {"temperature": 0.6, "repeat_penalty": 1.1, "stop": ["<|im_end|>"]}
    pull(path, model=file.read_bytes(), params=json.dumps(params).encode(), system=b"Be brief.")
    checkpoint = open_checkpoint(name)
    (blob,) = checkpoint.weights.digests
    assert Path(blob).parent == tmp_path / "blobs"
    assert checkpoint.weights.files_digest == open_checkpoint(str(file)).weights.files_digest
    assert checkpoint.sampling_defaults == {"temperature": 0.6, "repetition_penalty": 1.1}
    assert "system prompt for it is not applied" in caplog.text


def test_what_ollama_lacks_or_has_otherwise_is_refused(pull, model, file, tmp_path):
    library = "registry.ollama.ai/library"
    assert "ollama pull absent:7b" in refusal("absent:7b")
    pull(f"{library}/tuned/latest", model=file.read_bytes(), adapter=b"GGUF")
    assert "LoRA adapter" in refusal("tuned")
    pull(f"{library}/remote/cloud")
    assert "no GGUF file" in refusal("remote:cloud")
    its_own = write(model, tmp_path / "m.gguf", metadata={"qwen3.vision.block_count": 27})
    pull(f"{library}/sees/latest", model=its_own.read_bytes())
    assert "If Ollama converted it" in refusal("sees")
    for number, content in enumerate(["", "[]", '{"layers": [{"digest": "sha256:../x"}]}']):
        pull(f"{library}/damaged{number}/latest").write_text(content)
        assert "pull it again" in refusal(f"damaged{number}")
