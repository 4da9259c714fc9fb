"""Images with the prefix cache, drafts, pools, deaths and sleep."""

import asyncio
import os
import shutil
import signal

import psutil
import pytest
import safetensors.numpy

from nebulajax import ConfigError, RequestError
from tests.support import engines, hf, vision
from tests.support.engines import eventually, greedy
from tests.support.vision import asking, picture

pytestmark = pytest.mark.slow

PARAMS = greedy(12, logprobs=0)
QUESTION = "What is this, and what else is there to say about it?"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.save("qwen3-vl", tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def llm(folder, tmp_path_factory):
    """Its draft cannot see, and is the target's own text model."""
    draft = vision.save_text_part(folder, tmp_path_factory.mktemp("blind"))
    options = {"draft_workers": 1, "target_workers": 2, "policy": "paper", "depth": 3}
    with engines.start(folder, draft, **options) as llm:
        llm.generate("Hi", greedy(4), use_tqdm=False)
        assert tower(llm)["pid"] is None  # It waits for its first image.
        yield llm


def tower(llm):
    (stats,) = llm.stats()["encoders"]
    return stats


def ask(llm, folder, *parts, **options):
    (result,) = llm.chat(asking(*parts), PARAMS, use_tqdm=False, **options)
    vision.assert_as_transformers(folder, parts, result)
    return result


def test_two_images_under_one_text_share_no_page_and_one_image_is_encoded_once(llm, folder):
    other = picture(10)
    other.putpixel((39, 27), (255, 0, 255))
    before = tower(llm)["jobs"]
    first, second, again = (
        ask(llm, folder, p, QUESTION) for p in (picture(10), other, picture(10))
    )
    assert first.prompt_token_ids == second.prompt_token_ids
    assert first.outputs[0].logprobs != second.outputs[0].logprobs
    assert second.num_cached_tokens == 0 and again.num_cached_tokens >= 64
    ask(llm, folder, "Elsewhere in a prompt: ", other, QUESTION)
    assert tower(llm)["jobs"] == before + 2


def test_a_draft_that_cannot_see_proposes_and_deaths_change_nothing(llm, folder):
    prompts = [[picture(20 + n, 30 + 5 * n), QUESTION] for n in range(6)]
    params = greedy(60, logprobs=0)
    before = llm.stats()

    def kill():
        for worker in before["workers"][:2]:
            os.kill(worker["pid"], signal.SIGKILL)

    async def run():
        chats = [asking(*parts) for parts in prompts]
        chatting = asyncio.create_task(asyncio.to_thread(llm.chat, chats, params, use_tqdm=False))
        begun = before["generated_tokens"] + 20
        await asyncio.to_thread(eventually, lambda: llm.stats()["generated_tokens"] > begun)
        kill()
        return await chatting

    for parts, result in zip(prompts, asyncio.run(run()), strict=True):
        vision.assert_as_transformers(folder, parts, result)
    after = llm.stats()
    assert after["proposed_tokens"] > before["proposed_tokens"]
    eventually(lambda: llm.stats()["restarts"] == before["restarts"] + 2)


def test_a_dead_tower_starts_again_and_so_does_one_that_slept(llm, folder):
    ask(llm, folder, picture(30), QUESTION)
    os.kill(tower(llm)["pid"], signal.SIGKILL)
    ask(llm, folder, picture(31), QUESTION)
    pid = tower(llm)["pid"]
    llm.sleep()
    assert not psutil.pid_exists(pid)
    llm.wake_up()
    ask(llm, folder, picture(32), QUESTION)


def test_an_update_brings_its_tower_though_the_first_files_are_saved_over(tmp_path):
    served = vision.save("qwen3-vl", tmp_path / "served")
    new = vision.save("qwen3-vl", tmp_path / "new", seed=1)
    with engines.start(served, None) as llm:
        ask(llm, served, picture(40), QUESTION)
        shutil.copy(new / "model.safetensors", served)
        llm.update_weights(served)
        shutil.rmtree(served)
        ask(llm, new, picture(40), QUESTION)

        tensors = safetensors.numpy.load_file(new / "model.safetensors")
        of_text = {name: array for name, array in tensors.items() if "visual" not in name}
        of_tower = min(tensors.keys() - of_text.keys())
        with pytest.raises(ConfigError, match="the weights lack"):
            llm.update_weights(of_text | {of_tower: tensors[of_tower]})
        llm.update_weights(of_text)
        llm.sleep()
        llm.wake_up()
        ask(llm, new, picture(41), QUESTION)


def test_vllms_form_of_prompt_gives_the_same(llm, folder):
    text = "<|turn|>user\n<|vision_start|><|image_pad|><|vision_end|>Hi<|end|><|turn|>assistant\n"
    prompt = {"prompt": text, "multi_modal_data": {"image": picture(40)}}
    (result,) = llm.generate(prompt, PARAMS, use_tqdm=False)
    vision.assert_as_transformers(folder, [picture(40), "Hi"], result)
    with pytest.raises(RequestError, match="1 times, for 2 images"):
        llm.generate(prompt | {"multi_modal_data": {"image": [picture(0)] * 2}})


def test_what_cannot_be_shown_is_refused_before_any_work(llm):
    before = tower(llm)["jobs"]
    for parts, cause in [
        ([picture(50), b"GIF89a"], "Image 2: The image is damaged"),
        ([picture(n) for n in range(50, 70)], "maximum context length"),
        ([picture(50)] * 101, "max_images=100"),
    ]:
        with pytest.raises(RequestError, match=cause):
            llm.chat(asking(*parts))
    assert tower(llm)["jobs"] == before


def test_language_model_only_has_no_tower_and_the_same_text(folder, tmp_path):
    text_part = vision.save_text_part(folder, tmp_path)
    prompt = engines.random_prompt(30)
    with engines.start(folder, mode="plain", language_model_only=True) as llm:
        assert engines.token_ids(llm, [prompt], greedy(8)) == [
            hf.greedy(text_part, prompt, 8, True)
        ]
        assert llm.stats()["encoders"] == []
        with pytest.raises(RequestError, match="language_model_only"):
            llm.chat(asking(picture(0), QUESTION))
