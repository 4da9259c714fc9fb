"""The installed command, with lines and scripts that were written for vLLM."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support import hf

COMMAND = Path(sys.executable).with_name("nebulajax")
SLOW = pytest.mark.slow


def run(line, folder):
    (folder / "launch.py").write_text("raise SystemExit('The wrong launch.')")
    return subprocess.run([COMMAND, *shlex.split(line)], cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
def test_the_command_the_module_and_the_library_choose_alike(tmp_path):
    flags = ["--prompt=a", "--max_tokens=1", "--max_model_len=64", "--max_target_batch=1"]
    script = "import nebulajax; nebulajax.LLM('random:tiny', max_model_len=64, max_target_batch=1)"
    for line in (
        [COMMAND, "generate", "random:tiny", *flags],
        [sys.executable, "-m", "launch.generate", "--model=random:tiny", *flags],
        [sys.executable, "-c", script],
    ):
        done = subprocess.run(line, capture_output=True, text=True, check=True)
        assert done.stderr.count("For the CPU, chose --lookup=True --mode=colocated\n") == 1


@contextlib.contextmanager
def served(line):
    with subprocess.Popen([COMMAND, *shlex.split(line)], stderr=subprocess.PIPE, text=True) as own:
        try:
            log = ""
            while not (found := re.search(r"(http://\S+/v1)\n", log)):
                log += (more := own.stderr.readline())
                assert more, log
            yield found[1], log
        finally:
            own.kill()


@SLOW
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "name", "logged"),
    [
        ("", None, "chose --lookup=True"),
        (
            "--host 127.0.0.1 --served-model-name a b --api-key k --max-model-len 0.4k "
            "--dtype half",
            "b",
            "context is 400 tokens",
        ),
        (
            "-tp 1 --gpu-memory-utilization 0.9 --max-num-seqs 4 --trust-remote-code "
            "--no-enable-prefix-caching --max-num-batched-tokens 8192",
            None,
            "Ignoring max_num_batched_tokens",
        ),
        (
            "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 "
            """--allowed-origins '["*"]' --max-num-seqs=4 --kv-cache-dtype fp8_e4m3""",
            None,
            "Ignoring tool_call_parser",
        ),
        (
            """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3, """
            """"prompt_lookup_max": 4}' --max-num-seqs 4 --enforce-eager --seed 0""",
            None,
            "Ignoring prompt_lookup_max",
        ),
    ],
)
def test_a_line_for_vllm_serves(qwen, flags, name, logged):
    with served(f"serve {qwen} {flags} --port 0") as (url, log):
        body = {"model": name or str(qwen), "prompt": [5, 6], "max_tokens": 4, "ignore_eos": True}
        reply = httpx.post(f"{url}/completions", json=body, headers={"Authorization": "Bearer k"})
        assert reply.json()["usage"]["completion_tokens"] == 4 and logged in log


@SLOW
def test_vllms_variable_for_the_key_closes_the_server(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    with served("serve --config=tiny --mode=plain --max-num-seqs 1 --port 0") as (url, _):
        replies = [httpx.get(f"{url}/models", headers={"x-api-key": each}) for each in "jk"]
    assert [each.status_code for each in replies] == [401, 200]


SCRIPTS = [
    """
from vllm import LLM, SamplingParams
llm = LLM(model=MODEL, tensor_parallel_size=1, trust_remote_code=True, max_num_seqs=4, seed=0)
for output in llm.generate(["Hello", "Bye"], SamplingParams(temperature=0.8, top_p=0.95)):
    assert output.prompt and output.request_id and output.outputs[0].token_ids and output.finished
""",
    """
from vllm import LLM
llm = LLM(MODEL, dtype="auto", max_num_seqs=4, enforce_eager=True, gpu_memory_utilization=0.8)
params = llm.get_default_sampling_params()
params.temperature = 0
turns = [{"role": "user", "content": "Hi"}]
text = llm.get_tokenizer().apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
(chat,) = llm.chat(messages=turns, sampling_params=params)
(plain,) = llm.generate({"prompt": text}, params)
assert chat.outputs[0].token_ids == plain.outputs[0].token_ids
""",
    """
from vllm import LLM
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
speculation = {"model": MODEL, "num_speculative_tokens": 3}
llm = LLM(model=MODEL, speculative_config=speculation, max_model_len=256, max_num_seqs=4)
form = StructuredOutputsParams(choice=["yes.", "no."])
params = SamplingParams(structured_outputs=form, stop=["."])
(output,) = llm.generate(prompts="Is it?", sampling_params=params)[0].outputs
assert output.text in ("yes", "no") and output.stop_reason == "."
""",
]


@SLOW
@pytest.mark.parametrize("script", SCRIPTS, ids=["generate", "chat", "structured"])
def test_a_script_for_vllm_runs(qwen, script):
    exec(script.replace("vllm", "nebulajax"), {"MODEL": str(qwen)})


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("srve m", "Did you mean serve?"),
        ("serve m --cpu-offload-gb 4", "cpu_offload_gb is not implemented"),
        ("serve m --no-such-flag 3", "no-such-flag"),
        ("serve m n", "Unexpected argument 'n'"),
        ("serve m --allowed-origins example.com", "no origin"),
        ("plan Qwen/Qwen3-8B", "--cards"),
    ],
)
def test_a_bad_line_is_explained(line, said, tmp_path):
    done = run(line, tmp_path)
    assert done.returncode and said in done.stderr and "Traceback" not in done.stderr


@SLOW
def test_the_planner_needs_only_a_model_and_cards(tmp_path):
    done = run("plan Qwen/Qwen3-8B --cards h100 --devices 2 --requests 4 --json", tmp_path)
    best = json.loads(done.stdout)["best"]
    assert best["options"]["draft_model"] == "Qwen/Qwen3-0.6B" and best["tokens_per_s"] > 0


@SLOW
def test_a_batch_file_is_answered_and_resumed(qwen, tmp_path):
    def request(name, **body):
        body = {"model": "m", "prompt": [5, 6], "temperature": 0, "return_token_ids": True} | body
        return json.dumps(
            {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body}
        )

    def answer(*lines, model=qwen, output="out.jsonl"):
        source.write_text("\n\n".join(lines), encoding="utf-16", newline="\r\n")
        line = f"run-batch --model {model} -i in.jsonl -o {output} --served-model-name m"
        done = run(f"{line} --max-num-seqs 4", tmp_path)
        return done, {e["custom_id"]: e for e in map(json.loads, out.read_text().splitlines())}

    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    done, first = answer(request("good"), request("bad", top_p=7))
    assert done.returncode and first["bad"]["response"]["status_code"] == 400
    assert first["good"]["response"]["body"]["choices"][0]["token_ids"] == hf.greedy(
        qwen, [5, 6], 16
    )
    out.write_text(out.read_text() + '{"vers')
    done, second = answer(request("good"), request("bad"))
    assert not done.returncode and second["good"] == first["good"] and not second["bad"]["error"]
    done, third = answer(request("good", max_tokens=2))
    assert "It is unchanged" in done.stderr and third == second
    assert "line 3" in answer(request("good"), "{")[0].stderr
    done, fourth = answer(request("good"), request("bad"), model="random:tiny")
    assert done.returncode and "not random:tiny" in done.stderr and fourth == second
    printed = json.loads(answer(request("good"), output="/dev/stdout")[0].stdout)
    assert printed["response"]["body"]["choices"] == first["good"]["response"]["body"]["choices"]


@pytest.mark.parametrize(
    "line",
    [
        "serve m --api-key first second-secret --port x",
        "serve --api-key=first -second-secret --no-such-flag",
        "serve --config tiny --api-key first second/secret",
        "serve m n --admin_key first second-secret",
    ],
)
def test_no_error_prints_a_key(tmp_path, line):
    done = run(line, tmp_path)
    assert done.returncode and "secret" not in done.stderr + done.stdout
