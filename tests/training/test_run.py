"""`launch.distill` on tiny models."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
import scipy.special
import transformers

from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.training import answers, export
from tests.models.test_decoder import our_logits
from tests.support import engines, families, hf
from tests.support.engines import eventually, greedy, token_ids
from tests.support.launching import launch

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder, pick = tmp_path_factory.mktemp("distill"), random.Random(0)
    lines = ["".join(pick.choices("abcdefgh", k=pick.randint(3, 12))) for _ in range(100)]
    (folder / "prompts.txt").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def flags(qwen, home):
    """One layer of the target's two is the start."""
    options = engines.SMALL | {"model": qwen, "prompts": home / "prompts.txt", "layers": 1}
    options |= {"samples": 3, "max_tokens": 40, "epochs": 5, "batch_tokens": 128}
    return [*(f"--{name}={value}" for name, value in options.items()), "--nochat", "--json"]


@pytest.fixture(scope="module")
def unbroken(flags, home):
    done = launch("distill", *flags, f"--output={home / 'run'}", f"--export={home / 'export'}")
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def test_training_raises_held_out_acceptance(unbroken, home):
    assert unbroken["gain_from_training"]["low"] > 0
    assert unbroken["held_out_prompts"] == 20 and (home / "run" / "run.png").exists()
    assert unbroken["drafts"]["after"]["kv_token_bytes"] == 2 * 2 * 16 * 4
    assert (
        len({tuple(each.prompt) for each, _, _ in answers.scan(home / "run/answers.msgpack")}) == 80
    )


def test_the_stored_logprobs_are_the_targets(unbroken, home, qwen):
    answer, _, _ = next(answers.scan(home / "run" / "answers.msgpack"))
    logits = hf.logits(qwen, answer.prompt + answer.tokens[:-1])[len(answer.prompt) - 1 :]
    expected = -np.sort(-scipy.special.log_softmax(logits, axis=1))[:, :20]
    np.testing.assert_allclose(answer.likeliest[1], expected, atol=3e-4)
    assert answer.likeliest[0][:, 0].tolist() == logits.argmax(axis=1).tolist()


def test_a_run_that_is_killed_and_resumed_ends_with_the_same_weights(unbroken, flags, home):
    folder = home / "killed"
    folder.mkdir()
    shutil.copy(home / "run" / "distill.json", folder)
    stored = (home / "run" / "answers.msgpack").read_bytes()
    (folder / "answers.msgpack").write_bytes(
        stored[: len(stored) * 9 // 10]
    )  # As a kill leaves it.
    command = [sys.executable, "-m", "launch.distill", *flags, f"--output={folder}"]

    def kill_once(condition, *more):
        with psutil.Popen([*command, *more], stderr=subprocess.DEVNULL) as process:
            eventually(condition, 200)
            children = process.children()
            process.kill()
        psutil.wait_procs(children, 20)

    kill_once(lambda: any((folder / "checkpoints").glob("[3-9]")), "--checkpoint_every_s=0")
    assert not (folder / "model.safetensors").exists()
    kill_once((folder / "model.safetensors").exists)
    ours, theirs = ((each / "model.safetensors").read_bytes() for each in (folder, home / "run"))
    assert ours == theirs


def test_transformers_loads_the_export_and_gives_our_logits(unbroken, home):
    folder, ids = home / "export", list(range(30, 70))
    _, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()) and not (folder / "answers.msgpack").exists()
    np.testing.assert_allclose(our_logits(str(folder), ids), hf.logits(folder, ids), atol=2e-4)


def test_the_output_is_the_targets_with_the_new_draft(unbroken, home, qwen):
    with engines.start(qwen, home / "run", depth=3, mode="colocated") as llm:
        ours = token_ids(llm, [[64, 65, 66]], greedy(40))
        assert ours == [hf.greedy(qwen, [64, 65, 66], 40, ignore_eos=True)]
        assert llm.stats()["accepted_tokens"] > 0


def test_what_cannot_work_is_refused_and_nothing_is_written(unbroken, flags, home, qwen, tmp_path):
    (tmp_path / "few.txt").write_text("a\nb\n" * 50)
    draft = shutil.copytree(qwen, tmp_path / "draft")
    text = (draft / "tokenizer.json").read_text()
    (draft / "tokenizer.json").write_text(text.replace("<|end|>", "<|stop|>"))
    new = f"--output={tmp_path / 'new'}"

    def contents():
        return {p: p.stat().st_mtime_ns for each in (home, tmp_path) for p in each.rglob("*")}

    before = contents()
    for more, message in [
        ([new, f"--prompts={tmp_path / 'few.txt'}"], "has 2 different prompts"),
        ([new, f"--draft_model={draft}"], "different tokenizers"),
        ([new, "--layers=2"], "has 2 layers"),
        ([new, f"--export={draft}"], "not an empty folder"),
        ([f"--output={draft}"], "holds something else"),
        ([f"--output={home / 'run'}", "--epochs=4"], "epochs=5.0, not 4.0"),
    ]:
        done = launch("distill", *flags, *more)
        assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
    assert contents() == before


@pytest.mark.parametrize("name", ["random:tiny", hf.SMOL_135M])
def test_a_cut_model_keeps_its_ends_and_opens_again(name, tmp_path):
    model = open_checkpoint(name)
    export.write_model(tmp_path, model, *export.cut(model, 2))
    whole, cut = (
        dict(model.weights.tensors()),
        dict(open_checkpoint(str(tmp_path)).weights.tensors()),
    )
    for ours, theirs in [(0, 0), (1, len(model.weights.spec.layers) - 1)]:
        name = "model.layers.{}.mlp.up_proj.weight"
        assert np.array_equal(cut[name.format(ours)], whole[name.format(theirs)])
    assert transformers.AutoConfig.from_pretrained(tmp_path).num_hidden_layers == 2


def test_a_finished_run_is_measured_again_only_with_other_engine_options(unbroken, flags, home):
    folder = shutil.copytree(home / "run", home / "again")
    same, other = (
        json.loads(launch("distill", *flags, f"--output={folder}", *more).stdout)
        for more in ([], ["--depth=2"])
    )
    assert same == unbroken and (unbroken["depth"], other["depth"]) == (3, 2)


def test_a_head_is_served_as_it_was_trained(tmp_path):
    """For a target that the trainer of drafts cannot run: it has recurrent layers and experts."""
    target = hf.save(families.random_model("qwen3.5 experts"), tmp_path / "target")
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("".join(f"Question {number}\n" for number in range(16)))
    flags = [f"--model={target}", f"--prompts={prompts}", f"--output={tmp_path / 'head'}"]
    flags += ["--head=dspark", "--samples=1", "--max_tokens=30", "--epochs=150", "--nochat"]
    done = launch("distill", *flags, "--learning_rate=0.01", "--max_target_batch=4", "--json")
    assert done.returncode == 0, done.stderr[-3000:]
    fit = json.loads(done.stdout)["tokens_a_round_on_training_answers"]
    assert fit["served"] >= 4 and fit["served"] == pytest.approx(fit["predicted"], rel=0.02)
