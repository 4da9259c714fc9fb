"""Each family that sees, through a whole engine, against transformers."""

import matplotlib.cbook
import pytest
import torch
import transformers
from PIL import Image

from nebulajax import LLM
from tests.support import engines, llama_cpp, vision
from tests.support.engines import greedy
from tests.support.vision import asking, picture

pytestmark = pytest.mark.slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PARAMS = greedy(12, logprobs=0)
PROMPTS = [
    [picture(0), "What is this?"],
    ["Compare ", picture(1, 24, 56), picture(2, 33, 33), " with " * 8, picture(0), "."],
]
# The converter takes these as the published models have them.
FOR_GGUF = {
    "gemma3": {"query_pre_attn_scalar": 16, "num_hidden_layers": 6}
    | {"layer_types": ["sliding_attention"] * 5 + ["full_attention"]},
    "gemma4 small": {"pad_token_id": 0},
}


def check(folder, model, atol=2e-4, **options):
    with engines.start(model, mode="plain", max_model_len=400, **options) as llm:
        results = llm.chat([asking(*parts) for parts in PROMPTS], PARAMS, use_tqdm=False)
    for parts, result in zip(PROMPTS, results, strict=True):
        vision.assert_as_transformers(folder, parts, result, atol)


@pytest.mark.parametrize("name", vision.MODELS)
def test_a_family_gives_transformers_logprobs(name, tmp_path):
    check(vision.save(name, tmp_path), tmp_path)


@pytest.mark.parametrize("kernels", ["xla", pytest.param("tpu", marks=pytest.mark.exhaustive)])
def test_other_kernels_let_an_images_tokens_see_each_other(kernels, tmp_path):
    check(vision.save("gemma3", tmp_path), tmp_path, kernels=kernels)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    llama_cpp.source()
    folders = {}
    jobs = []
    for name in vision.MODELS:
        folder = tmp_path_factory.mktemp("seeing")
        folders[name] = vision.save(name, folder / "original", **FOR_GGUF.get(name, {}))
        (folder / "files").mkdir()
        jobs.append((folders[name], folder / "files" / "model.gguf", "F32"))
        jobs.append((folders[name], folder / "files" / "mmproj-model.gguf", "F32"))
    llama_cpp.convert(jobs)
    return folders


@pytest.mark.parametrize("name", vision.MODELS)
def test_a_gguf_file_finds_its_mmproj_and_sees_the_same(name, converted):
    folder = converted[name]
    settings = vision.MODELS[name][4]
    sizes = {key: settings[key] for key in settings.keys() - {"patch_size", "image_seq_length"}}
    model = folder.parent / "files" / "model.gguf"
    # Gemma 3's projector is always written in float16.
    atol = 5e-3 if name == "gemma3" else 2e-4
    check(folder, model, atol, tokenizer=folder, mm_processor_kwargs=sizes)


def test_smolvlm_gives_transformers_greedy_tokens_on_a_photograph():
    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    messages = asking(photo.crop((0, 100, 512, 220)), "Describe this image.")
    with LLM(SMOLVLM, dtype="float32", max_model_len=1024) as llm:
        (result,) = llm.chat(messages, greedy(16), use_tqdm=False)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=16)[0]
    assert result.prompt_token_ids + result.outputs[0].token_ids == expected.tolist()
