"""Describes what a program can rely on. It uses only public names, so it runs in a release too."""

import dataclasses
import inspect
import json
import pkgutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import msgspec
from prometheus_client.parser import text_string_to_metric_families

import launch
import nebulajax
from nebulajax.config import NAMED_CONFIGS, Config

TINY = {"config": "tiny", "max_draft_batch": 1, "max_target_batch": 1, "depth": 4}
TINY |= {"lookup": True, "draft_quantization": "int8"}
TINY_FLAGS = [f"--{name}={value}" for name, value in TINY.items()]

# Each runs in a release's folder.
BATCH = [*TINY_FLAGS, "--prompts=prompts.csv", "--seed=3", "--max_tokens=12", "--logprobs=1"]
DISTILL = [*TINY_FLAGS, "--prompts=distill.txt", "--layers=1", "--samples=1", "--max_tokens=8"]
DISTILL += ["--epochs=3", "--batch_tokens=64", "--max_model_len=64", "--json"]
HEAD = ["--model=random:tiny", "--head=dspark", "--prompts=distill.txt", "--samples=1", "--json"]
HEAD += ["--max_tokens=12", "--epochs=3", "--max_model_len=64", "--max_target_batch=1", "--nochat"]
OPENAI_BATCH = [*TINY_FLAGS, "--input_file=requests.jsonl", "--output_file=responses.jsonl"]
SELFTEST = [*TINY_FLAGS[:4], "--mode=plain"]
SIMULATE = ["--profile=profile.json", "--requests=2", "--max_tokens=8", "--transfers=profiled"]
SIMULATE += ["--window=whole"]
REPORTS = {
    "generate": [*TINY_FLAGS, "--prompt=Hi", "--max_tokens=4", "--logprobs=0", "--temperature=0"],
    "simulate": SIMULATE,
    "plan": [*SIMULATE[:3], "--devices=2"],
    "bench": ["--emulate", "--requests=2", "--max_tokens=8", "--repeats=1", "--window=whole"],
    "faults": ["--schedules=1", "--processes=1"],
}

_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12, "seed": 1}
_COMPLETION = {"prompt": "Hi", "max_tokens": 12, "seed": 1}
_RESPONSE = {"input": "Hi", "max_output_tokens": 12, "seed": 1}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_TOOL = {"type": "function", "function": {"name": "now"}}
_FORCED = {"tools": [_TOOL], "tool_choice": _TOOL, "max_tokens": 99}
_REQUESTS = {
    "completion": ("POST", "/v1/completions", _COMPLETION | {"logprobs": 0, "echo": True}),
    "streamed completion": ("POST", "/v1/completions", _COMPLETION | _STREAM),
    "chat": ("POST", "/v1/chat/completions", _CHAT | {"logprobs": True, "top_logprobs": 1}),
    "streamed chat": ("POST", "/v1/chat/completions", _CHAT | _STREAM),
    "tool call": ("POST", "/v1/chat/completions", _CHAT | _FORCED),
    "response": ("POST", "/v1/responses", _RESPONSE),
    "streamed response": ("POST", "/v1/responses", _RESPONSE | {"stream": True}),
    "message": ("POST", "/v1/messages", _CHAT),
    "streamed message": ("POST", "/v1/messages", _CHAT | {"stream": True}),
    "count tokens": ("POST", "/v1/messages/count_tokens", _CHAT),
    "tokenize": ("POST", "/tokenize", _CHAT | {"return_token_strs": True}),
    "detokenize": ("POST", "/detokenize", {"tokens": [39, 72]}),
    "bad request": ("POST", "/v1/completions", _COMPLETION | {"n": 0}),
    "models": ("GET", "/v1/models", None),
    "model": ("GET", "/v1/models/random:tiny", None),
    "tokenizer": ("GET", "/tokenizer_info", None),
    "health": ("GET", "/health", None),
    "stats": ("GET", "/stats", None),
    "add a worker": ("POST", "/workers", {"role": "draft"}),
    "remove a worker": ("DELETE", "/workers/2", None),
}
OPENAI_REQUESTS = [
    {"custom_id": name, "method": "POST", "url": _REQUESTS[name][1], "body": _REQUESTS[name][2]}
    for name in ("completion", "chat", "response", "bad request")
]


def run(command, flags, folder):
    done = subprocess.run(
        [sys.executable, "-m", f"launch.{command}", *flags],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def shape(value):
    """Its keys and kinds of value. A list's items are laid over each other."""
    if isinstance(value, dict):
        return {"#" if key.isdigit() else key: shape(each) for key, each in value.items()}
    if isinstance(value, list):
        return {"[]": _overlaid(map(shape, value))} if value else {}
    return {bool: "bool", int: "number", float: "number", str: "text"}.get(type(value))


def _overlaid(shapes):
    shapes = [each for each in shapes if each is not None]
    if not shapes or not isinstance(shapes[0], dict):
        return shapes[0] if shapes else None
    keys = dict.fromkeys(key for each in shapes for key in each)
    return {key: _overlaid(each.get(key) for each in shapes) for key in keys}


def library():
    return {name: _describe(getattr(nebulajax, name)) for name in nebulajax.__all__}


def _describe(kind):
    members = {
        name: _parameters(member) if inspect.isfunction(member) else "attribute"
        for name, member in inspect.getmembers(kind)
        if not name.startswith("_") or name in ("__init__", "__enter__", "__exit__")
        if not hasattr(Exception, name) or inspect.isfunction(member)
    }
    if dataclasses.is_dataclass(kind):
        members |= {field.name: "attribute" for field in dataclasses.fields(kind)}
    return {"bases": {each.__name__: True for each in kind.__mro__}, "members": members}


def _parameters(function):
    described = {}
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        described[each.name] = facts = {}
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            facts["place"] = place
        if each.default is not each.empty:
            facts["default"] = repr(each.default)
        elif each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            facts["required"] = True
    return described


def commands():
    names = [each.name for each in pkgutil.iter_modules(launch.__path__)]
    sources = {name: Path(*launch.__path__, f"{name}.py").read_text() for name in names}
    return [name for name in names if '__name__ == "__main__"' in sources[name]]


def flags(command):
    said = subprocess.run(
        [sys.executable, "-m", f"launch.{command}", "--helpxml"], capture_output=True, text=True
    )
    return {
        flag.findtext("name"): {
            "default": flag.findtext("default"),
            "type": flag.findtext("type"),
            "values": {each.text: True for each in flag.findall("enum_value")},
        }
        for flag in ElementTree.fromstring(said.stdout).findall("flag")
        if "launch" in flag.findtext("file")
    }


def configs():
    return {name: msgspec.to_builtins(Config(**each)) for name, each in NAMED_CONFIGS.items()}


def routes(http):
    """`http` is a client of a server with `TINY`'s options, and it sends the admin key."""
    described = {}
    for name, (method, path, body) in _REQUESTS.items():
        reply = http.request(method, path, json=body, timeout=200)
        events = [line[6:] for line in reply.text.split("\n") if line.startswith("data: {")]
        content = list(map(json.loads, events)) or reply.json()
        described[name] = {"status": reply.status_code, "shape": shape(content)}
        if name in ("completion", "chat", "tokenize"):
            (choice,) = content.get("choices", [content])
            described[name]["says"] = (
                choice.get("text") or choice.get("message") or choice["tokens"]
            )
    return described


def metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {
        sample.name: {"type": family.type, "labels": dict.fromkeys(sample.labels, True)}
        for family in families
        for sample in family.samples
    }


def broken(promised, found, path=""):
    """What `found` lacks or has changed. It may have more, except for a required argument."""
    if not (isinstance(promised, dict) and isinstance(found, dict)):
        is_kept = found == promised or promised is None
        return [] if is_kept else [f"{path} was {promised!r}, and is {found!r}"]
    is_optional_now = "members" in path and "default" in found
    gone = promised.keys() - found.keys() - ({"required"} if is_optional_now else set())
    faults = [f"{path}/{key} is gone" for key in promised if key in gone]
    if "members" in path and found.get("required") is True and "required" not in promised:
        faults.append(f"{path} is now required")
    for key, each in found.items():
        if key in promised:
            faults += broken(promised[key], each, f"{path}/{key}")
        elif "members" in path and isinstance(each, dict) and each.get("required") is True:
            faults.append(f"{path}/{key} is new and required")
    return faults
