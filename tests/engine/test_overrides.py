"""The options that stand in for parts of a model's files, against files that were changed."""

import shutil
import subprocess
import sys

import pytest
import transformers

from launch.arguments import normalize
from nebulajax import LLM, ConfigError
from nebulajax.config import Config, check_options
from nebulajax.planning.target import open_for_requests
from tests.support import hf
from tests.support.engines import greedy, random_prompt, token_ids

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
TEMPLATE = "{% for m in messages %}{{ mood }}\n{{ m.content }}{% endfor %}"
TURNS = [{"role": "user", "content": "Hi"}]


def opened(model, **options):
    return open_for_requests(Config(**check_options({"model": model, **options})))


@pytest.mark.slow
def test_yarn_by_an_option_gives_the_tokens_of_yarn_in_the_file(qwen, tmp_path):
    changed, prompt = shutil.copytree(qwen, tmp_path / "changed"), random_prompt(40)
    rope = transformers.AutoConfig.from_pretrained(qwen).rope_parameters
    hf.edit_json(changed / "config.json", rope_parameters=rope | YARN)
    with LLM(qwen, rope_scaling=YARN, mode="plain", max_num_seqs=1) as llm:
        (output,) = token_ids(llm, [prompt], greedy(12))
    assert output == hf.greedy(changed, prompt, 12, True) != hf.greedy(qwen, prompt, 12, True)


def test_a_changed_rope_keeps_its_theta(qwen, tmp_path):
    model = shutil.copytree(qwen, tmp_path / "model")
    hf.edit_json(model / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 77})
    given = opened(model, hf_overrides={"rope_parameters": YARN, "eos_token_id": 9})
    hf.edit_json(model / "config.json", rope_parameters=YARN | {"rope_theta": 77})
    assert given.weights.spec == opened(model).weights.spec and 9 in given.eos_token_ids


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_from_a_file_with_usual_variables(qwen, tmp_path, encoding):
    (path := tmp_path / "chat.jinja").write_text(TEMPLATE, encoding=encoding, newline="\r\n")
    own = opened(qwen, chat_template=path, default_chat_template_kwargs='{"mood": "é"}').tokenizer
    assert own.decode(own.encode_chat(TURNS, {}, 99)) == "é\nHi"
    assert own.decode(own.encode_chat(TURNS, {"mood": "glad"}, 99)) == "glad\nHi"


def test_a_model_with_no_tokenizer_takes_another(qwen, tmp_path):
    bare = shutil.copytree(
        qwen, tmp_path / "bare", ignore=shutil.ignore_patterns("token*", "chat*")
    )
    expected = transformers.AutoTokenizer.from_pretrained(qwen)("Hello")["input_ids"]
    assert opened(bare, tokenizer=qwen).tokenizer.encode("Hello", 99) == expected


def test_sampling_defaults_are_changed_one_by_one(qwen, tmp_path):
    model = shutil.copytree(qwen, tmp_path / "model")
    hf.edit_json(model / "generation_config.json", temperature=0.6, top_k=20)
    changes = {"override_generation_config": {"temperature": 0.2}}
    assert opened(model, **changes).sampling_defaults == {"temperature": 0.2, "top_k": 20}
    assert opened(model, generation_config="none", **changes).sampling_defaults == {
        "temperature": 0.2
    }


def test_an_object_may_be_given_key_by_key():
    line = "--hf-overrides.rope_scaling.factor=4 --hf-overrides.rope_scaling.rope_type=yarn"
    (flag,) = normalize(line.split())
    assert flag == '--hf_overrides={"rope_scaling": {"factor": 4, "rope_type": "yarn"}}'


def test_an_object_that_is_given_in_two_ways_is_refused():
    command = [sys.executable, "-m", "launch.serve", "--rope-scaling={}", "--hf-overrides={}"]
    assert (
        "hf_overrides is set twice"
        in subprocess.run(command, text=True, stderr=subprocess.PIPE).stderr
    )


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"hf_overrides": {"rope_scalling": YARN}}, "rope_scalling in hf_overrides"),
        ({"hf_overrides": "{rope}"}, "JSON object"),
        ({"chat_template": "missing.jinja"}, "Cannot read the chat template"),
        ({"chat_template": "{% for %}"}, "Cannot use that chat template"),
        ({"tokenizer": hf.SMOL_135M}, "more than its 267 tokens"),
        ({"override_generation_config": {"num_beams": 2}}, "num_beams"),
        ({"override_generation_config": {"top_p": 7}}, "top_p"),
    ],
)
def test_a_bad_one_is_named(qwen, options, said):
    with pytest.raises(ConfigError, match=said):
        opened(qwen, **options)
