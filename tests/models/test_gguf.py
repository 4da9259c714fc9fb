"""GGUF files against llama.cpp's Python package, transformers and SentencePiece."""

import io
import random
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers

from nebulajax import ConfigError
from nebulajax.models.loading.built_in import byte_tokenizer
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.models.loading.formats.gguf.blocks import type_of
from nebulajax.models.loading.formats.gguf.tokenizer import read_tokenizer
from tests.support import gguf_files, hf
from tests.support.engines import random_prompt
from tests.support.gguf_files import WIDE, Type, write
from tests.support.parity import divergence, our_logits, widened

TYPES = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "MXFP4"]
TYPES += ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ1_0", "TQ2_0", "IQ1_S", "IQ1_M"]
TYPES += ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
PROMPT = random_prompt(40)
TEXTS = ["Hello,  world!\n\n  It's 12345.67 o'clock\t", " é中文 🙂 x\r\n", "", "a" * 40 + "   "]


@pytest.fixture(scope="module")
def model():
    return hf.random_model("qwen3", **WIDE)


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    return write(model, tmp_path_factory.mktemp("gguf") / "m-Q4_K_M.gguf", gguf_files.mixed)


def refusal(name):
    with pytest.raises(ConfigError) as caught:
        open_checkpoint(str(name))
    assert str(name) in str(caught.value) and "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_gives_the_packages_weights_and_stays_packed(model, tmp_path, kind, monkeypatch):
    monkeypatch.setattr("nebulajax.models.loading.formats.gguf.tensors._SLICE_BYTES", 10_000)
    path = write(model, tmp_path / "m.gguf", lambda name: Type[kind])
    theirs = {each.name: each for each in gguf.GGUFReader(path).tensors}
    weights = open_checkpoint(str(path)).weights
    for ours, stored in [("0.self_attn.q_proj", "0.attn_q"), ("1.mlp.down_proj", "1.ffn_down")]:
        expected = gguf.quants.dequantize(theirs[f"blk.{stored}.weight"].data, Type[kind])
        found = weights.read(f"model.layers.{ours}.weight", ())
        np.testing.assert_array_equal(widened(found), expected)
    growth = weights.nbytes / sum(each.n_bytes for each in theirs.values())
    if kind == "IQ3_S":  # The first of those two was widened, and the second was not.
        assert 1.13 < growth <= 1.15 and found.codebook == "iq3_s"
    else:
        assert 1 <= growth < 1.06


@pytest.mark.parametrize(("number", "bits", "levels"), [(41, 1, [-1, 1]), (42, 2, [-1, 0, 1, 2])])
def test_the_types_that_the_package_cannot_read_yet(number, bits, levels):
    """Q1_0 and Q2_0 are a float16, and then each code in turn from the lowest bits."""
    rng, stored_type = np.random.default_rng(0), type_of(number)
    blocks = rng.integers(256, size=(12, 18), dtype=np.uint8)
    blocks[:, :2] = (scales := rng.normal(size=(12, 1)).astype(np.float16)).view(np.uint8)
    codes = np.unpackbits(blocks[:, 2:], bitorder="little").reshape(12, -1, bits) @ [1, 2][:bits]
    expected = (np.float32(levels)[codes] * scales).reshape(3, -1)
    matrix = stored_type.kind.outline(expected.shape, np.empty)
    matrix.set_rows(0, stored_type.read(blocks))
    np.testing.assert_array_equal(widened(matrix), expected)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_logits_are_those_of_transformers_on_the_same_file(family, tmp_path):
    model = hf.random_model(family, tie_word_embeddings=family == "llama", **WIDE)
    path = write(model, tmp_path / "m.gguf", gguf_files.mixed)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=path.name, dtype=torch.float32
    )
    expected = theirs(torch.tensor([PROMPT])).logits[0].detach().numpy()
    assert expected.std() > 0.5
    for kernels in ("auto", "xla"):
        np.testing.assert_allclose(our_logits(path, PROMPT, kernels), expected, atol=3e-4)
    quick = our_logits(path, PROMPT, kv_dtype="float16", is_exact=False)
    assert 0 < divergence(expected, quick) < 2e-3


def test_rope_scalings_are_those_of_the_config(tmp_path):
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "rope_theta": 1e4}
    llama3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    model = hf.random_model("llama", rope_parameters=llama3, **WIDE)
    scaled = model.model.rotary_emb.inv_freq.numpy()
    divisors = (1e4 ** -(np.arange(64) / 64) / scaled).astype(np.float32)
    path = write(model, tmp_path / "a.gguf", tensors={"rope_freqs.weight": (divisors, Type.F32)})
    rope = open_checkpoint(str(path)).weights.spec.attentions[0].rope
    np.testing.assert_allclose(rope.frequencies(128), scaled, rtol=1e-6)

    yarn = {"type": "yarn", "factor": 4.0, "original_context_length": 512}
    path = write(model, path, metadata={f"llama.rope.scaling.{key}": yarn[key] for key in yarn})
    spec = open_checkpoint(str(path)).weights.spec
    assert (spec.attentions[0].rope.scaling, spec.max_positions) == ("yarn", 2048)


def test_smollm2s_tokenizer_and_template_are_rebuilt():
    theirs = transformers.AutoTokenizer.from_pretrained(hf.SMOL_135M)
    metadata = gguf_files.vocabulary_of(theirs.backend_tokenizer, len(theirs) + 9, "smollm")
    metadata |= {"tokenizer.chat_template": theirs.chat_template, "tokenizer.ggml.eos_token_id": 2}
    ours, endings = read_tokenizer(metadata)
    assert endings == {0, 2, 4} and ours.backend.get_vocab() == theirs.get_vocab()
    for text in [*TEXTS, Path(__file__).read_text(), "<|im_start|>a<|im_end|>"]:
        assert (ids := ours.encode(text, 10**5)) == theirs.encode(text)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    turns = [{"role": "user", "content": "Hi"}]
    expected = theirs.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert ours.encode_chat(turns, {}, 99) == expected


def test_a_sentencepiece_vocabulary_splits_as_sentencepiece_does():
    trained, lines = io.BytesIO(), Path(__file__).read_text().splitlines()
    options = {"model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=trained, **options
    )
    theirs, ids = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()), range(700)
    own = {"model": "llama", "tokens": [*map(theirs.id_to_piece, ids)], "bos_token_id": 1}
    own |= {
        "scores": [*map(theirs.get_score, ids)],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * 441,
    }
    ours, _ = read_tokenizer({f"tokenizer.ggml.{key}": own[key] for key in own})
    for text in [*TEXTS, *(line for line in lines if "s>" not in line)]:  # That is its EOS.
        assert (found := ours.encode(text, 999)) == [1, *theirs.encode(text)]
        assert ours.decode(found) == text


def test_a_file_may_be_named_by_its_folder_its_type_or_any_of_its_shards(model, tmp_path):
    write(model, tmp_path / "m-F16.gguf", lambda name: Type.F16, split_max_tensors=10)
    whole = open_checkpoint(str(tmp_path)).weights
    assert len({path for path, _ in whole.files.values()}) == 3
    for name, tensor in whole.tensors():
        np.testing.assert_allclose(tensor, model.get_parameter(name).detach(), atol=1e-3)
    write(model, tmp_path / "m-BF16.gguf", lambda name: Type.BF16, {"general.sampling.temp": 0.6})
    for name in (f"{tmp_path}:f16", tmp_path / "m-F16-00002-of-00003.gguf"):
        assert open_checkpoint(str(name)).weights == whole
    assert open_checkpoint(f"{tmp_path}:BF16").sampling_defaults == {"temperature": 0.6}
    assert "It has m-BF16, m-F16" in refusal(tmp_path)
    assert "no GGUF file for Q4_0" in refusal(f"{tmp_path}:Q4_0")
    assert "no such file" in refusal(tmp_path / "absent.gguf")
    (tmp_path / "m-F16-00003-of-00003.gguf").unlink()
    assert "00003-of-00003.gguf (No such file" in refusal(f"{tmp_path}:F16")


def test_a_truncated_or_foreign_file_gets_a_clear_error(file, qwen, tmp_path):
    content, path = file.read_bytes(), tmp_path / "m.gguf"
    for size in (4, 20, 300, 3000, len(content) // 2, len(content) - 40):
        path.write_bytes(content[:size])
        assert "cut short" in refusal(path)
    for foreign in (b"", b"<!DOCTYPE html>", (qwen / "model.safetensors").read_bytes()):
        path.write_bytes(foreign)
        assert "not a GGUF file" in refusal(path)
    for version, named in ((b"\1\0\0\0", "version 1"), (b"\0\0\0\3", "big-endian")):
        path.write_bytes(b"GGUF" + version + content[8:])
        assert named in refusal(path)


def test_a_damaged_header_opens_or_is_refused_but_never_crashes(file, tmp_path):
    content, rng, refused = file.read_bytes(), random.Random(0), 0
    header_bytes = gguf.GGUFReader(file).data_offset
    for turn in range(150):
        damaged = bytearray(content)
        damaged[rng.randrange(header_bytes)] = rng.randrange(256)
        (path := tmp_path / f"{turn}.gguf").write_bytes(damaged)
        try:
            open_checkpoint(str(path))
        except ConfigError:
            refused += 1
        path.unlink()
    assert refused > 75


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "architecture mamba"),
        ({"metadata": {"qwen3.expert_count": 8}}, "expert_count=8"),
        ({"metadata": {"qwen3.rope.dimension_count": 8}}, "rope.dimension_count=8"),
        ({"metadata": {"qwen3.block_count": 3}}, "lack blk.2"),
        ({"metadata": {"tokenizer.ggml.pre": "viking"}}, "viking"),
        ({"metadata": {"tokenizer.ggml.pre": None}}, "does not name"),
        ({"metadata": {"tokenizer.ggml.model": "bert"}}, "bert"),
        ({"tensors": {"blk.0.x.weight": (np.zeros(4, "f4"), Type.F32)}}, "blk.0.x.weight"),
        ({"tensors": {"x": (np.zeros((1, 36), "u1"), Type.NVFP4)}}, "NVFP4"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(model, tmp_path, changes, named):
    assert named in refusal(write(model, tmp_path / "m.gguf", **changes))


def test_tensors_must_tile_the_file(file, tmp_path):
    whole, damaged = file.read_bytes(), tmp_path / "damaged.gguf"
    reader = gguf.GGUFReader(file)
    variants = [whole[: len(whole) // 2] + whole, whole + whole, whole + bytes(64)]
    for tensor in (reader.tensors[0], reader.tensors[3], reader.tensors[-1]):
        offset_at = tensor.field.offset + sum(part.nbytes for part in tensor.field.parts[:-1])
        for bit in (0, 5, 12):
            flipped = bytearray(whole)
            flipped[offset_at + bit // 8] ^= 1 << bit % 8
            variants.append(flipped)
    for number, content in enumerate(variants):
        damaged.with_stem(str(number)).write_bytes(content)
        assert "download it again" in refusal(damaged.with_stem(str(number)))


@pytest.mark.parametrize(
    ("added", "stops"),
    [
        (["<|end|>", "<|user|>"], ["<|end|>"]),
        (["<|im_start|>", "<|im_end|>"], ["<|im_end|>"]),
        (["<end_of_turn>", "<|file_sep|>", "<|fim_prefix|>"], ["<end_of_turn>", "<|file_sep|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>"]),
        (["</s>", "<|tool_response>"], ["<|tool_response>"]),
    ],
)
@pytest.mark.parametrize("kind", [gguf.TokenType.NORMAL, gguf.TokenType.USER_DEFINED])
def test_an_answer_stops_where_llama_cpp_would_whatever_the_tokens_kind(added, stops, kind):
    metadata = gguf_files.vocabulary_of(byte_tokenizer().backend, 256, "gpt-2")
    metadata["tokenizer.ggml.tokens"] += added
    metadata["tokenizer.ggml.token_type"] += [kind] * len(added)
    tokenizer, endings = read_tokenizer(metadata)
    assert [added[token - 256] for token in sorted(endings)] == stops
    assert tokenizer.encode("".join(stops), 99) == sorted(endings)


@pytest.mark.parametrize(
    ("key", "value", "setting"),
    [
        ("yarn_attn_factor", 0.875, {"attn_factor": 0.875}),
        ("yarn_attn_factor", 1.25, {"attention_factor": 1.25}),
        ("yarn_attn_factor", 1.0, {}),
        ("attn_factor", 0.5, {"attn_factor": 0.5}),
    ],
)
def test_yarns_factor_is_that_of_the_config_that_was_converted(
    model, tmp_path, key, value, setting
):
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 128, key: value}
    metadata = {f"qwen3.rope.scaling.{name}": scaling[name] for name in scaling}
    spec = open_checkpoint(str(write(model, tmp_path / "m.gguf", metadata=metadata))).weights.spec
    usual = (1 + 0.1 * np.log(4)) * setting.get("attn_factor", 1)
    assert spec.attentions[0].rope.amplitude == pytest.approx(
        setting.get("attention_factor", usual)
    )
