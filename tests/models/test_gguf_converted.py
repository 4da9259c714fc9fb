"""Files that llama.cpp's own converter wrote, against the checkpoints that it was given."""

import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch

from nebulajax.models.families import GGUF_FAMILIES
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.models.loading.formats.gguf.tensors import open_header
from nebulajax.models.loading.formats.gguf.tokenizer import read_tokenizer
from nebulajax.models.loading.head_checkpoint import open_head
from tests.support import engines, families, gguf_files, heads, hf, llama_cpp
from tests.support.engines import random_prompt
from tests.support.families import GLOBAL, GROWING, LOCAL
from tests.support.parity import CHUNK, divergence, our_logits, widened

pytestmark = pytest.mark.slow

PROMPT = random_prompt(2 * CHUNK)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "rope_theta": 1e4, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GEMMA3_ROPES = {
    GLOBAL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    LOCAL: {"rope_type": "default", "rope_theta": 70.0},
}
# A file cannot hold some of the cases' settings. Those take the values of the published models.
CHANGES = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True},
    "qwen2": {"use_sliding_window": False},
    "mistral": {"sliding_window": None},
    "ministral3": {"rope_parameters": GROWING},
    "phi3": {"sliding_window": 11},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3": {"query_pre_attn_scalar": 16, "rope_parameters": GEMMA3_ROPES}
    | {"num_hidden_layers": 6, "layer_types": [LOCAL] * 5 + [GLOBAL]},
    "qwen3 experts": {"norm_topk_prob": True, "mlp_only_layers": []},
    "gpt-oss": {"swiglu_limit": 7.0},
}
WIDE = {"hidden_size": 64, "shared_expert_intermediate_size": 64}
# By name: the family's case, its further changes, the file's type, and the converter's switches.
FILES = {name: (name, {}, "F32") for name in families.CASES} | {
    "granite 4, dense": ("granite 4", {"num_local_experts": 0, "num_experts_per_tok": 0}, "F32"),
    "llama, fused": ("llama", {}, "F32", "fuse_qkv"),
    "qwen3.5 experts, fused": ("qwen3.5 experts", {}, "F32", "fuse_qkv", "fuse_gate_up_exps"),
    "qwen3.5 experts, quantized": ("qwen3.5 experts", WIDE, "Q8_0"),
    "gpt-oss, quantized": ("gpt-oss", {}, "Q8_0"),
    "granite experts, quantized": ("granite experts", {"hidden_size": 96, "head_dim": 16}, "Q8_0"),
}
ARCHITECTURES = {
    "gemma4_unified_text": "Gemma4UnifiedForConditionalGeneration",
    "ministral3": "Ministral3ForCausalLM",
}


def save_as_published(model, folder):
    """The converter expects configs as they were published, not as transformers writes them."""
    hf.save(model, folder)
    config = model.config
    if architecture := ARCHITECTURES.get(config.model_type):
        hf.edit_json(folder / "config.json", architectures=[architecture])
    if config.model_type == "granitemoehybrid":
        hf.edit_json(folder / "config.json", layer_types=["attention"] * config.num_hidden_layers)
    return folder


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """By name, each model and its folder. The file lies beside that."""
    llama_cpp.source()
    models, jobs = {}, []
    for name, (case, changes, *options) in FILES.items():
        model = families.random_model(case, **CHANGES.get(case, {}) | changes)
        model.set_attn_implementation("eager")
        folder = save_as_published(model, tmp_path_factory.mktemp("converted") / "model")
        models[name] = model, folder
        jobs.append((folder, folder.with_suffix(".gguf"), *options))
    llama_cpp.convert(jobs)
    return models


def opened(folder, **options):
    return open_checkpoint(str(folder.with_suffix(".gguf")), tokenizer=str(folder), **options)


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_logits_of_its_checkpoint(converted, name):
    model, folder = converted[name]
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT])).logits[0].numpy()
    weights = opened(folder).weights
    ours = our_logits(weights, PROMPT)
    expected = expected[:, : ours.shape[1]]  # The converter cuts Gemma's padding off.
    assert expected.std() > 0.5 and ours.shape[1] >= 258
    if "quantized" in name:
        assert weights.dtype == "bfloat16" and any(".experts." in own for own in weights.schemes)
        assert 0 < divergence(expected, ours) < 5e-3
    else:
        np.testing.assert_allclose(ours, expected, atol=3e-4)


def test_every_architecture_has_a_file(converted):
    headers = [open_header(str(folder.with_suffix(".gguf"))) for _, folder in converted.values()]
    architectures = {header.metadata["general.architecture"] for header in headers}
    with_towers = {"qwen3vl", "qwen3vlmoe"}  # The tests of images convert those.
    assert architectures | with_towers == set(GGUF_FAMILIES)


def test_longropes_long_factors_are_read_too(converted):
    _, folder = converted["phi3"]
    ours, theirs = (
        checkpoint.weights.spec.for_context(500).attentions[0].rope
        for checkpoint in (opened(folder), open_checkpoint(str(folder)))
    )
    assert ours.divisors == theirs.divisors == (2, 3, 7)
    assert ours.amplitude == pytest.approx(theirs.amplitude)


def test_the_mtp_head_inside_a_file_is_the_checkpoints_and_drafts(tmp_path):
    llama_cpp.source()
    pair = heads.Pair("mtp", tmp_path)
    folder = tmp_path / "target"
    file = folder.with_suffix(".gguf")
    llama_cpp.convert([(folder, file, "F32")])
    ours = open_head(str(file), opened(folder), is_target=True, dummy=False).head
    theirs = open_head(pair.target, open_checkpoint(pair.target), is_target=True, dummy=False).head
    for (name, tensor), (_, expected) in zip(ours.tensors(), theirs.tensors(), strict=True):
        np.testing.assert_allclose(widened(tensor), widened(expected), atol=1e-6, err_msg=name)

    with engines.start(file, file, tokenizer=pair.target, mode="colocated", depth=3) as llm:
        (tokens,) = engines.token_ids(llm, [PROMPT], engines.greedy(20))
        assert llm.stats()["proposed_tokens"]
    assert tokens == hf.greedy(pair.target, PROMPT, 20, ignore_eos=True)


@pytest.mark.parametrize(
    "name",
    [
        *("llama-spm", "llama-bpe", "qwen2", "qwen35", "phi-3", "gemma-4", "refact", "starcoder"),
        *("deepseek-llm", "deepseek-coder", "gpt-2", "mpt", "falcon", "command-r"),
    ],
)
def test_llama_cpps_tokenizer_vectors(name):
    path = llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer, _ = read_tokenizer(open_header(str(path)).metadata)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        found = tokenizer.backend.encode(text, add_special_tokens=False).ids
        assert found == list(map(int, line.split())), text


@pytest.mark.parametrize(
    ("repo", "rule"),
    [
        ("HuggingFaceTB/SmolLM3-3B", "smaug-bpe"),
        ("ibm-granite/granite-4.0-350m", "dbrx"),
    ],
)
def test_a_published_tokenizer_splits_alike_by_its_rules_name(repo, rule):
    theirs = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(repo, "tokenizer.json"))
    ours, _ = read_tokenizer(gguf_files.vocabulary_of(theirs, theirs.get_vocab_size(), rule))
    text = (llama_cpp.source() / "models" / "ggml-vocab-gpt-2.gguf.inp").read_text()
    assert ours.encode(text, 10**5) == theirs.encode(text).ids
