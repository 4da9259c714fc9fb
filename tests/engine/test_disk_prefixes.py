"""`kv_cache_dir` keeps prefixes through evictions and restarts, and never gives a wrong one."""

import os

import pytest

from nebulajax import LLM, ConfigError
from tests.support import engines, families, hf
from tests.support.engines import eventually, greedy, random_prompt

PROMPT = random_prompt(300)
CACHED = 288  # Its whole pages.


def answer(llm, prompt=PROMPT, **options):
    (result,) = llm.generate([prompt], greedy(12, **options), use_tqdm=False)
    return result.num_cached_tokens, result.outputs[0].token_ids


def files_in(folder):
    """The first pages of a prefix come first."""
    return sorted(folder.glob("*/*.kv"), key=lambda path: -path.stat().st_mtime_ns)


def test_a_prefix_outlives_the_engine_and_its_eviction_and_damage_is_a_miss(qwen, tmp_path):
    expected = hf.greedy(qwen, PROMPT, 12, ignore_eos=True)
    options = {"kv_cache_dir": tmp_path, "host_kv_tokens": 512, "mode": "plain"}
    with engines.start(qwen, **options) as llm:
        assert answer(llm) == (0, expected)
        answer(llm, random_prompt(100))  # It is too short to keep.
    files = files_in(tmp_path)
    assert len(files) == (300 + 11) // 16
    assert {path.stat().st_mode & 0o077 for path in [files[0].parent, *files]} == {0}

    def evict(seed):
        for number in range(3):
            answer(llm, random_prompt(240, seed + number))
        eventually(lambda: not llm.stats()["host_pages_in_use"])

    with engines.start(qwen, **options) as llm:
        assert answer(llm) == (CACHED, expected)
        evict(1)
        assert answer(llm) == (CACHED, expected)
        assert answer(llm, cache_salt="another tenant") == (0, expected)

        whole = files[9].read_bytes()
        for seed, (page, content) in enumerate(
            [(9, whole[:-1] + bytes([whole[-1] ^ 1])), (7, whole), (5, b"")], 1
        ):
            evict(10 * seed)
            files[page].write_bytes(content)
            assert answer(llm) == (16 * page, expected)
        evict(100)
        assert answer(llm) == (CACHED, expected), "the damaged pages were written again"


@pytest.mark.slow
def test_another_models_pages_are_never_used_and_the_folder_keeps_its_bound(qwen, tmp_path):
    other = hf.save(hf.random_model("qwen3", seed=1), tmp_path / "other")
    folder = tmp_path / "kv"
    with engines.start(qwen, kv_cache_dir=folder) as llm:
        answer(llm)
    file_bytes = files_in(folder)[0].stat().st_size
    options = {"kv_cache_dir": folder, "kv_cache_dir_gb": 12 * file_bytes / 1e9}
    expected = hf.greedy(other, PROMPT, 12, ignore_eos=True)
    for cached in (0, 160):
        with engines.start(other, **options) as llm:
            assert answer(llm) == (cached, expected)
        assert 10 <= len(files_in(folder)) <= 12


@pytest.mark.slow
@pytest.mark.parametrize(("family", "mode"), [("qwen3.5", "colocated"), ("gemma3", "pooled")])
def test_states_windows_and_drafts_come_back_too(tmp_path, family, mode):
    model = hf.save(families.random_model(family), tmp_path / "model")
    expected = hf.greedy(model, PROMPT, 12, ignore_eos=True)
    for cached in (0, CACHED):
        with engines.start(model, model, mode=mode, depth=3, kv_cache_dir=tmp_path / "kv") as llm:
            assert answer(llm) == (cached, expected)
            stats = llm.stats()
        assert stats["accepted_tokens"] == stats["proposed_tokens"] > 0


def test_a_folder_that_is_not_our_own_is_refused(qwen, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / f"nebulajax-kv-{os.getuid()}").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ConfigError, match="it is a link, or another user's"):
        LLM(qwen, kv_cache_dir=tmp_path, depth=0)
    with pytest.raises(ConfigError, match="needs one machine, and enable_prefix_caching"):
        LLM(qwen, kv_cache_dir=tmp_path, enable_prefix_caching=False, depth=0)
