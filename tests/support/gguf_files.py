"""Writes GGUF files with llama.cpp's own Python package."""

import json

import gguf
import numpy as np

from nebulajax.models.loading.built_in import byte_tokenizer

Type = gguf.GGMLQuantizationType
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 128}
# The package cannot round to these types, so they get random blocks. Each has the places of its
# float16s, and how large they may be for weights of about a sixteenth.
_HALVES = {
    Type.Q2_K: {80: 6e-3, 82: 9e-3},
    Type.Q3_K: {108: 2e-3},
    Type.Q4_K: {0: 3e-4, 2: 2e-3},
    Type.Q5_K: {0: 2e-4, 2: 3e-3},
    Type.Q6_K: {208: 5e-5},
    Type.IQ4_NL: {0: 1e-3},
    Type.IQ4_XS: {0: 6e-5},
    Type.IQ3_S: {0: 5e-4},
    Type.IQ3_XXS: {0: 5e-4},
    **{kind: {0: 1e-3} for kind in (Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S)},
    Type.IQ1_S: {0: 1e-2},
    Type.IQ1_M: {54: 2e-5},
}


def stored(weights, kind):
    if kind not in _HALVES:
        return gguf.quants.quantize(weights, kind)
    rng = np.random.default_rng(abs(int(weights[0, 0] * 1e9)))
    inputs, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(weights.size // inputs, size), dtype=np.uint8)
    for at, most in _HALVES[kind].items():
        halves = rng.uniform(most / 2, most, (len(blocks), 1)).astype(np.float16)
        blocks[:, at : at + 2] = halves.view(np.uint8)
    if kind is Type.IQ1_M:  # The top four bits of its float16.
        blocks[:, 55] |= 0x20
    return blocks.reshape(len(weights), -1)


def vocabulary_of(backend, size, pre):
    model, added = json.loads(backend.to_str())["model"], backend.get_added_tokens_decoder()
    tokens = [backend.id_to_token(n) for n in range(size)]
    kinds = [3 if n in added else 1 if token else 5 for n, token in enumerate(tokens)]
    own = {"model": "gpt2", "pre": pre, "token_type": kinds}
    own["tokens"] = [token or f"[PAD{n}]" for n, token in enumerate(tokens)]
    own["merges"] = [" ".join(pair) for pair in model["merges"]]
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


def write(model, path, kind_of=lambda name: Type.F32, metadata=None, tensors=None, **options):
    """The rows stay as they are, so a Llama file is of another model than `model`."""
    config, family = model.config, model.config.model_type
    writer = gguf.GGUFWriter(path, family, **options)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_eos_token_id(config.eos_token_id)
    own = vocabulary_of(byte_tokenizer().backend, config.vocab_size, "gpt-2")
    # The package writes no empty list, so one token that no test meets is a merge.
    own["tokenizer.ggml.tokens"][258], own["tokenizer.ggml.token_type"][258] = "ĀĀ", 1
    own["tokenizer.ggml.merges"] = ["Ā Ā"]
    own["tokenizer.chat_template"] = byte_tokenizer().loaded.chat_template
    for key, value in (own | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        name, weights = names.get_name(name, (".weight", ".bias")), parameter.detach().numpy()
        kind = kind_of(name) if weights.ndim == 2 else Type.F32
        writer.add_tensor(name, stored(weights, kind), raw_dtype=kind)
    for name, (array, kind) in (tensors or {}).items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def mixed(name):
    """Every form of quantized matrix, with q, k and v of two kinds as in a Q4_K_M file."""
    kinds = {"token_embd": Type.Q6_K, "attn_v": Type.Q6_K, "blk.0.attn_output": Type.Q5_0}
    kinds |= {"blk.0.ffn_down": Type.Q5_K, "blk.1.ffn_down": Type.IQ3_S, "blk.0.ffn": Type.IQ4_XS}
    kinds |= {"blk.1.ffn_up": Type.Q4_1, "blk.1.ffn_gate": Type.Q8_0, "attn_output": Type.Q3_K}
    kinds |= {"blk.1.attn_q": Type.Q2_K, "blk.1.attn_k": Type.IQ2_XS}
    return next((kind for part, kind in kinds.items() if part in name), Type.Q4_K)
