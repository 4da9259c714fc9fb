"""A small random model of each family that sees, and transformers' answers about images."""

import functools
import io
import json
import re

import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image
from transformers.initialization import no_init_weights

from nebulajax.models.loading.built_in import byte_tokenizer
from tests.support import families, hf
from tests.support.families import CASES, EXPERTS, GEMMA, HYBRID

TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>"]
TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
TOKENS += ["<start_of_image>", "<image_soft_token>", "<end_of_image>"]
TOKENS += [
    "<|image>",
    "<|image|>",
    "<image|>",
    "<|vision_start|>",
    "<|image_pad|>",
    "<|vision_end|>",
]
IDS = {token: number for number, token in enumerate(TOKENS, 258)}
VOCAB = 288
TEXT = hf.SMALL | {"vocab_size": VOCAB, "pad_token_id": 3}

# Heads of 24 need padding on a CPU, as those of 72 do.
SIGLIP = {"hidden_size": 48, "intermediate_size": 40, "num_attention_heads": 2}
SIGLIP |= {"num_hidden_layers": 2, "image_size": 32, "patch_size": 4}
QWEN = {"depth": 3, "hidden_size": 64, "intermediate_size": 40, "num_heads": 2, "patch_size": 4}
QWEN |= {"out_hidden_size": 48, "num_position_embeddings": 25}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2]}
QWEN_PROCESSOR = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1600}}
GEMMA4 = SIGLIP | {"num_key_value_heads": 1, "head_dim": 24, "position_embedding_size": 80}
GEMMA4_PROCESSOR = {"patch_size": 4, "max_soft_tokens": 70}
UNCHANGED = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _qwen(kind, text, **vision):
    return kind, {"rope_parameters": QWEN_ROPE} | text, QWEN | vision, {}, QWEN_PROCESSOR


# By name: its `model_type`, and the settings of its text, its tower, its whole and its processor.
MODELS = {
    "smolvlm": (
        "idefics3",
        {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]},
        SIGLIP,
        {"scale_factor": 2},
        HALVES | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    ),
    "gemma3": (
        "gemma3",
        CASES["gemma3"][1] | {"final_logit_softcapping": None},
        SIGLIP | {"vision_use_head": False},
        {"mm_tokens_per_image": 16},
        {"size": {"height": 32, "width": 32}, "image_seq_length": 16},
    ),
    "gemma4 small": (
        "gemma4",
        CASES["gemma4"][1] | {"vocab_size_per_layer_input": VOCAB},
        GEMMA4 | {"use_clipped_linears": True},
        {},
        GEMMA4_PROCESSOR,
    ),
    "gemma4 large": (
        "gemma4",
        families.GEMMA4 | {"use_bidirectional_attention": "vision"},
        GEMMA4 | {"standardize": True},
        {},
        GEMMA4_PROCESSOR,
    ),
    "gemma4 unified": (
        "gemma4_unified",
        GEMMA | {"global_head_dim": 32, "use_bidirectional_attention": "vision"},
        {"patch_size": 2, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 80},
        {"audio_config": {"audio_embed_dim": 16}},  # The converter insists on one.
        {"patch_size": 2, "max_soft_tokens": 70},
    ),
    "qwen3-vl": _qwen("qwen3_vl", {}, deepstack_visual_indexes=[0, 1]),
    "qwen3-vl experts": _qwen("qwen3_vl_moe", EXPERTS, deepstack_visual_indexes=[1]),
    "qwen3.5": _qwen(
        "qwen3_5",
        HYBRID | {"head_dim": 32, "rope_parameters": QWEN_ROPE | {"partial_rotary_factor": 0.5}},
    ),
}
# By the start of a `model_type`: its image token, its template's words for one, and its processor.
FAMILIES = {
    "idefics3": ("<image>", "<image>", "Idefics3"),
    "gemma3": ("<image_soft_token>", "<start_of_image>", "Gemma3"),
    "gemma4": ("<|image|>", "<|image|>", "Gemma4"),
    "qwen3": ("<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>", "Qwen2VL"),
}
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|end|>{% endfor %}{{ '<|turn|>assistant\n' }}"
)


def _family(kind):
    return next(family for start, family in FAMILIES.items() if kind.startswith(start))


def save(name, folder, seed=0, **text_changes):
    kind, text, vision, whole, processor = MODELS[name]
    token, written, _ = _family(kind)
    id_name = "image_token_index" if kind == "gemma3" else "image_token_id"
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=TEXT | text | text_changes,
        vision_config=dict(vision),
        **whole | {id_name: IDS[token]},
    )
    with no_init_weights():
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.tie_weights()
    generator = torch.Generator().manual_seed(seed)
    for own, tensor in model.state_dict().items():
        tensor.uniform_(*_bounds(kind, own, tensor), generator=generator)
    model.save_pretrained(folder)
    tensors = safetensors.torch.load_file(file := folder / "model.safetensors")
    safetensors.torch.save_file(_as_published(kind, tensors), file, {"format": "pt"})
    tokenizer = byte_tokenizer().loaded
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    # The converter would cut off the rows that have no token.
    tokenizer.add_tokens([f"<unused{number}>" for number in range(len(tokenizer), VOCAB)])
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", written)
    tokenizer.save_pretrained(folder)
    settings = (UNCHANGED if kind.startswith("gemma4") else HALVES) | processor
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def save_text_part(source, folder):
    """That of Qwen3-VL, as a Qwen3."""
    whole = load(source)
    settings = whole.config.text_config.to_dict()
    del settings["model_type"], settings["rope_parameters"]["mrope_section"]
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**settings))
    model.model.load_state_dict(whole.model.language_model.state_dict())
    model.lm_head.load_state_dict(whole.lm_head.state_dict())
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast.from_pretrained(source).save_pretrained(folder)
    return folder


def _as_published(kind, tensors):
    if kind == "qwen3_vl_moe":
        return tensors | {n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n}
    if kind == "gemma3":
        inner = re.compile(r"vision_tower\.(?!vision_model)")
        return {inner.sub("vision_tower.vision_model.", n): t for n, t in tensors.items()}
    return tensors


def _bounds(kind, name, tensor):
    if name.endswith(("_min", "_max")):  # Close enough to cut some values off.
        return (1.0, 2.0) if name.endswith("max") else (-2.0, -1.0)
    if "patch_embed" in name and tensor.ndim > 3:
        return -0.2, 0.2
    is_text = "language_model" in name or "mm_soft_emb_norm" in name
    return families.bounds(name, tensor, is_offset=is_text and kind in ("gemma3", "qwen3_5"))


def picture(seed, width=40, height=28):
    """Smooth noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


def as_bytes(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def asking(*parts):
    """One message of texts and images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


@functools.lru_cache(maxsize=2)
def load(folder):
    auto = transformers.AutoModelForImageTextToText
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def oracle(folder, parts, output=()):
    """Transformers' prompt for `asking(*parts)`, and its logprobs for each token after it."""
    model = load(folder)
    kind = model.config.model_type
    token, *_ = _family(kind)
    images = [part for part in parts if not isinstance(part, str)]
    inputs, expansions = _processed(folder, kind, images)
    shown = iter(expansions)
    text = "".join(part if isinstance(part, str) else next(shown) for part in parts)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    prompt = tokenizer.encode(f"<|turn|>user\n{text}<|end|><|turn|>assistant\n")
    ids = torch.tensor([prompt + list(output)])
    is_image = (ids == IDS[token]).long()
    if kind != "idefics3":
        inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = is_image
    if kind == "gemma4_unified":  # Left to itself, its forward pass makes Gemma 3's masks.
        shaped = torch.zeros(*ids.shape, 0)
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, shaped, None, None, None, is_image
        )
    with torch.no_grad():
        logits = model(input_ids=ids, **inputs).logits[0]
    return prompt, logits.log_softmax(-1)[len(prompt) - 1 :].numpy()


def _processed(folder, kind, images):
    """The processors for Qwen and Gemma 4 need torchvision, so their tokens are spelt out here."""
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    if kind == "gemma4_unified":
        settings |= {"patch_size": 3 * settings["patch_size"], "pooling_kernel_size": 1}
    processor = getattr(transformers, f"{_family(kind)[2]}ImageProcessorPil")(**settings)
    if kind == "idefics3":
        inputs = dict(processor([images], return_tensors="pt", return_row_col_info=True))
        whole = transformers.Idefics3Processor(processor, byte_tokenizer().loaded, 16)
        expansions = [whole.replace_image_token(inputs, at) for at in range(len(images))]
        return {name: inputs[name] for name in inputs if "pixel" in name}, expansions
    inputs = dict(processor(images, return_tensors="pt"))
    if kind == "gemma3":
        expansion = f"\n\n<start_of_image>{'<image_soft_token>' * 16}<end_of_image>\n\n"
        return {"pixel_values": inputs["pixel_values"]}, [expansion] * len(images)
    if kind.startswith("gemma4"):
        counts = inputs.pop("num_soft_tokens_per_image")
        return inputs, [f"<|image>{'<|image|>' * int(count)}<image|>" for count in counts]
    counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
    return inputs, [f"<|vision_start|>{'<|image_pad|>' * n}<|vision_end|>" for n in counts]


def assert_as_transformers(folder, parts, result, atol=2e-4):
    """`result` is greedy, and has logprobs."""
    output = result.outputs[0]
    prompt, logprobs = oracle(folder, parts, output.token_ids[:-1])
    np.testing.assert_equal(result.prompt_token_ids, prompt)
    ours = [
        own[token].logprob for token, own in zip(output.token_ids, output.logprobs, strict=True)
    ]
    np.testing.assert_allclose(ours, logprobs.max(axis=1), atol=atol)
    assert output.token_ids == logprobs.argmax(axis=1).tolist()
