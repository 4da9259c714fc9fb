"""What a start leaves for later, or takes from a cache, changes no token."""

import threading

import numpy as np
import psutil
import pytest

from nebulajax import LLM, SamplingParams
from nebulajax.programs import weight_cache
from nebulajax.programs.compiling import Programs
from nebulajax.programs.round_programs import Key
from nebulajax.protocol.messages import Role
from tests.support import gguf_files, hf
from tests.support.engines import greedy, random_prompt, token_ids
from tests.support.rig import Rig, joined, plan_of

PROMPTS = [random_prompt(length) for length in (2, 40, 170)]
SAMPLED = SamplingParams(max_tokens=20, temperature=0.8, seed=5)


def test_a_worker_serves_undrafted_from_its_first_programs_until_the_rest_are_there(
    qwen, monkeypatch
):
    monkeypatch.setattr("nebulajax.planning.plan._FEW_LAYERS", 0)
    later = []
    monkeypatch.setattr(threading.Timer, "start", lambda timer: later.append(timer.function))
    rig = Rig(qwen, qwen, mode="colocated", depth=5)
    compiled = rig.runners[0]._compiled  # noqa: SLF001
    missing = compiled.missing
    assert {Key("propose", 4), Key("forward", 6), Key("forward", 54)} <= set(missing)

    before = rig.generate(PROMPTS[1:], SAMPLED)
    assert compiled.missing == missing
    assert {len(tokens) for rounds in before for tokens in rounds} == {1}
    for prompt, rounds in zip(PROMPTS[1:], before, strict=True):
        assert joined(rounds) == hf.seeded_choices(qwen, prompt, joined(rounds), SAMPLED)

    (finish_starting,) = later
    finish_starting()
    after = rig.generate(PROMPTS[1:], SAMPLED)
    assert not compiled.missing
    assert list(map(joined, after)) == list(map(joined, before))
    assert max(len(tokens) for rounds in after for tokens in rounds) == 6


def test_packed_weights_are_mapped_again_unless_they_are_damaged_or_out_of_date(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(weight_cache, "_LEAST_BYTES", 0)
    monkeypatch.setattr(weight_cache, "_SPARED_DISK_BYTES", 0)
    packs = []
    load_model = weight_cache.load_model
    monkeypatch.setattr(
        weight_cache, "load_model", lambda *a, **k: packs.append(1) or load_model(*a, **k)
    )

    def write_model(seed):
        model = hf.random_model("qwen3", seed, **gguf_files.WIDE)
        return gguf_files.write(model, tmp_path / "m.gguf", gguf_files.mixed)

    def load(**options):
        """Whether it packed, and the weights' bytes."""
        packs.clear()
        setup = plan_of(tmp_path / "m.gguf", None, **options).workers[0].start.setups[0]
        loaded = weight_cache.load_weights(Programs(setup), setup, {}, lambda _: None)
        loaded.keep()
        return bool(packs), [np.asarray(array).tobytes() for array in loaded.arrays]

    write_model(0)
    _, packed = load(weight_cache_gb=0)
    assert not list(tmp_path.glob("*/weights"))
    assert [load(), load()] == [(True, packed), (False, packed)]

    (path,) = tmp_path.glob("*/weights/*.weights")
    whole = path.read_bytes()
    for damaged in (whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:], whole[:9000], b""):
        path.unlink()
        path.write_bytes(damaged)
        assert [load(), load()] == [(True, packed), (False, packed)]
    assert caplog.text.count("is damaged") == 3

    write_model(1)
    has_packed, other = load(weight_cache_gb=1.5 * len(whole) / 1e9)
    assert has_packed and other != packed
    assert len(list(tmp_path.glob("*/weights/*.weights"))) == 1 and not path.exists()


@pytest.mark.slow
def test_an_own_copy_that_is_mapped_still_shares_its_targets_embedding(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(weight_cache, "_LEAST_BYTES", 0)
    monkeypatch.setattr(weight_cache, "_SPARED_DISK_BYTES", 0)
    model = hf.save(hf.random_model("qwen3", **gguf_files.WIDE).bfloat16(), tmp_path / "model")
    options = {"mode": "colocated", "depth": 3, "draft_quantization": "int4", "dtype": "auto"}
    packed, mapped = (Rig(model, model, **options) for _ in range(2))
    assert len(list(tmp_path.glob("*/weights/*.weights"))) == 1
    assert mapped.generate(PROMPTS, SAMPLED) == packed.generate(PROMPTS, SAMPLED)
    draft, target = (mapped.runners[0].models[role].weights for role in (Role.DRAFT, Role.TARGET))
    assert set(map(id, draft)) & set(map(id, target))


@pytest.mark.slow
def test_the_context_is_the_models_own_and_its_kv_takes_no_memory_until_it_is_used(tmp_path):
    sizes = {"max_position_embeddings": 32768, "head_dim": 512, "num_key_value_heads": 6}
    model = hf.save(hf.random_model("qwen3", **sizes), tmp_path)  # 1.6 GB of KV.
    with LLM(model, depth=0, platform="cpu") as llm:
        assert token_ids(llm, PROMPTS[1:2], greedy(8)) == [hf.greedy(model, PROMPTS[1], 8, True)]
        if psutil.virtual_memory().available > 6e9:
            assert llm.max_model_len == 32768
        assert psutil.Process(llm.stats()["workers"][0]["pid"]).memory_info().rss < 1e9
