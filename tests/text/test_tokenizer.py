"""However a checkpoint keeps its tokenizer and template, the ids are those of transformers."""

import base64
import io
import json
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers

from nebulajax import RequestError
from nebulajax.models.loading.built_in import byte_tokenizer
from nebulajax.models.loading.checkpoint import open_checkpoint
from tests.support import hf


@pytest.fixture
def folder(qwen, tmp_path):
    return shutil.copytree(qwen, tmp_path / "model")


MESSAGES = [
    {"role": "user", "content": "Qu'est-ce que <b>猫</b>?"},
    {"role": "assistant", "content": "A cat.", "note": {"é": "<&>"}},
    {"role": "user", "content": "Thanks"},
]


TEMPLATE = """{{ bos_token }}
{% if tools is not none %}TOOLS{% endif %}
{%- generation %} Said {% endgeneration -%}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'bard' %}{{ raise_exception('No bards here') }}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {{ state.turns }} {{ message.content.split('?')[0].strip() }}
    {% if message.note %}{{ message.note | tojson }}{% continue %}{% endif %}
{% endfor %}
{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}
"""


def test_smollm2s_template_gives_the_ids_of_transformers():
    oracle = transformers.AutoTokenizer.from_pretrained(hf.SMOL_135M)
    expected = oracle.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    tokenizer = open_checkpoint(hf.SMOL_135M).tokenizer
    assert tokenizer.encode_chat(MESSAGES, {}, 999) == expected
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]
    assert tokenizer.encode_chat(in_parts, {}, 999) == expected


@pytest.mark.parametrize("place", ["file", "config", "named", "processor"])
def test_a_template_renders_as_in_transformers_wherever_it_is_kept(folder, place):
    config = {"bos_token": "<|turn|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    if place in ("config", "named"):
        (folder / "chat_template.jinja").unlink()
        named = [{"name": "rag", "template": "no"}, {"name": "default", "template": TEMPLATE}]
        config["chat_template"] = TEMPLATE if place == "config" else named
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    expected = transformers.PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        MESSAGES, add_generation_prompt=True, enable_thinking=False
    )["input_ids"]
    if place == "processor":
        (folder / "chat_template.jinja").unlink()
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    tokenizer = open_checkpoint(str(folder)).tokenizer
    assert tokenizer.encode_chat(MESSAGES, {"enable_thinking": False}, 999) == expected
    with pytest.raises(RequestError, match="No bards here"):
        tokenizer.encode_chat([{"role": "bard", "content": ""}], {}, 999)


def test_a_template_runs_in_a_sandbox(folder):
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1] }}")
    with pytest.raises(RequestError, match="unsafe"):
        open_checkpoint(str(folder)).tokenizer.encode_chat(MESSAGES, {}, 999)


TEXT = "<s>Hello  wörld, 猫<extra> 12345</s>"
SIMPLE = "{{ bos_token }}{% for m in messages %}<{{ m.content }}>{{ eos_token }}{% endfor %}"


def as_vocab_and_merges(folder):
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "vocab.json").write_text(json.dumps(vocab | {"ll": 256}))
    (folder / "merges.txt").write_text("#version: 0.2\nl l\n")
    (folder / "tokenizer.json").unlink()
    return {"tokenizer_class": "GPT2Tokenizer"}


def as_sentencepiece(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["Hello world, hello all", "A lower wall"] * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer.json").unlink()
    return {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}


def with_a_special_tokens_map(folder):
    (folder / "special_tokens_map.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return {"tokenizer_class": "PreTrainedTokenizerFast"}


def with_tokens_only_in_its_config(folder):
    added = {"258": {"content": "<extra>", "special": True}}
    return {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added}


@pytest.mark.parametrize(
    "store",
    [
        as_vocab_and_merges,
        as_sentencepiece,
        with_a_special_tokens_map,
        with_tokens_only_in_its_config,
    ],
)
def test_every_way_of_storing_a_tokenizer(folder, store):
    hf.random_model("llama").save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(store(folder)))
    (folder / "chat_template.jinja").write_text(SIMPLE)
    ours, oracle = (
        open_checkpoint(str(folder)).tokenizer,
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    assert ours.encode(TEXT, 999) == oracle.encode(TEXT) != byte_tokenizer().encode(TEXT, 999)
    assert ours.decode(oracle.encode(TEXT)) == oracle.decode(oracle.encode(TEXT), True)
    assert ours.encode_chat(MESSAGES, {}, 999) == oracle.apply_chat_template(MESSAGES)["input_ids"]


def test_a_chat_with_tools_takes_the_template_named_for_them(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("Use {{ tools[0].name }}")
    tokenizer = open_checkpoint(str(folder)).tokenizer
    token_ids = tokenizer.encode_chat(MESSAGES, {"tools": [{"name": "sun"}]}, 999)
    assert tokenizer.decode(token_ids) == "Use sun"


@pytest.mark.parametrize("last", ["Hi, ", "<", "|", "\n", ""])
def test_a_final_message_is_continued_whatever_it_says(last):
    tokenizer, messages = byte_tokenizer(), [{"role": "assistant", "content": last}]
    token_ids = tokenizer.encode_chat(messages, {"continue_final_message": True}, 999)
    assert tokenizer.decode(token_ids, skip_special_tokens=False) == f"<|turn|>assistant\n{last}"


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "return_tensors"])
def test_a_templates_variables_cannot_replace_it_or_steer_transformers(name):
    tokenizer, variables = byte_tokenizer(), {name: "{{ 6 * 7 }}"}
    assert tokenizer.encode_chat(MESSAGES, variables, 999) == tokenizer.encode_chat(
        MESSAGES, {}, 999
    )
    tokenizer.loaded.chat_template = "{{ " + name + " }}"
    with pytest.raises(RequestError, match=f"a variable named {name}"):
        tokenizer.encode_chat(MESSAGES, variables, 999)


def test_a_tokenizers_own_code_is_never_run(folder):
    (folder / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    hf.edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["mine.Mine", None]})
    assert open_checkpoint(str(folder)).tokenizer.encode("a", 9) == [64]
    assert not (folder / "ran").exists()


def test_mistrals_own_file_alone_gives_its_ids_with_a_bos(tmp_path):
    hf.random_model("mistral", vocab_size=300).save_pretrained(tmp_path)
    pieces = [bytes([byte]) for byte in range(256)] + [b"ll", b"he", b"hell"]
    names = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    config = {"pattern": r"\w+|\W", "default_vocab_size": 279, "default_num_special_tokens": 20}
    tekken = {
        "config": config | {"version": "v7"},
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
        "special_tokens": [{"rank": at, "token_str": name} for at, name in enumerate(names)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}")
    model, hello = open_checkpoint(str(tmp_path)), [20 + 258, 20 + ord("o")]
    assert model.tokenizer.encode("hello", 99) == [1, *hello] and 2 in model.eos_token_ids
    question = [{"role": "user", "content": "hello"}]
    assert model.tokenizer.encode_chat(question, {}, 99) == [1, 3, *hello]


def test_with_no_class_named_a_text_is_split_as_tokenizer_json_says(tmp_path):
    """Llama's usual class would take these for SentencePiece's."""
    hf.save(hf.random_model("llama"), tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    expected = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
    assert open_checkpoint(str(tmp_path)).tokenizer.encode(TEXT, 999) == expected
