"""A request's settings as JSON has them, in an HTTP body or a row of a file.

Each that vLLM, SGLang, llama.cpp or OpenAI knows is honoured, or refused by name.
"""

import re
from typing import Any, Literal, TypeVar

import msgspec

from nebulajax.config import OPTION_TYPES
from nebulajax.engine.image_prompts import SeenPrompt
from nebulajax.engine.llm import InternalLLM
from nebulajax.errors import RequestError
from nebulajax.params import MAX_BIASES, SamplingParams, StructuredOutputsParams
from nebulajax.text.tokenizer import Tokenizer

MAX_MESSAGES = 4096

Json = dict[str, Any]
StructT = TypeVar("StructT", bound=msgspec.Struct)

# What we lack, with the values that ask for nothing.
LACKING: dict[str, tuple[Any, ...]] = {
    # OpenAI's.
    **dict.fromkeys(("audio", "web_search_options"), ()),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "verbosity": ("medium",),
    # vLLM's.
    **dict.fromkeys(("chat_template", "prompt_embeds", "guided_whitespace_pattern"), ()),
    "truncation_side": ("left",),
    **dict.fromkeys(("logprob_token_ids", "logits_processors"), ([],)),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "vllm_xargs"), ({},)),
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs", "repetition_detection"), ({},)),
    **dict.fromkeys(("use_beam_search", "watermarking", "priority", "structural_tag"), (0,)),
    **dict.fromkeys(("return_prompt_text", "return_token_offsets", "return_mm_kwargs"), (0,)),
    **dict.fromkeys(("return_weight_versions", "routed_experts_prompt_start"), (0,)),
    **dict.fromkeys(("length_penalty", "stream_interval"), (1,)),
    "thinking_token_budget": (-1,),
    # SGLang's.
    **dict.fromkeys(("lora_path", "custom_logit_processor", "stop_regex"), ("", [])),
    "return_hidden_states": (False,),
    "separate_reasoning": (True,),
    # llama.cpp's.
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("n_probs", "grammar_lazy", "lora"), (0, [])),
    **dict.fromkeys(("typical_p", "tfs_z"), (1,)),
    "top_n_sigma": (-1, 0),
}
# Their names for what we have.
ALIASES = {
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "no_stop_trim": "include_stop_str_in_output",
}
# The fields that ask for a structure, and which one.
STRUCTURES = {
    **{f"guided_{name}": name for name in ("json", "regex", "choice", "grammar")},
    "json_schema": "json",
    "regex": "regex",
    "grammar": "grammar",
    "ebnf": "grammar",
}
_ALWAYS_SO = ("disable_any_whitespace", "disable_additional_properties", "disable_fallback")


class JsonSchema(msgspec.Struct):
    schema: Json | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: Json | None = None  # llama.cpp's place for it.


class OutputFields(msgspec.Struct, kw_only=True):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    bad_words: list[str] | None = None
    allowed_token_ids: list[int] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    n: int = 1
    prompt_logprobs: int | None = None
    timeout_s: float | None = None
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Json = {}
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Json | str | None = None
    regex: str | None = None
    grammar: str | None = None
    ebnf: str | None = None

    def sampling_params(self, **changes: Any) -> SamplingParams:
        names = SamplingParams.__dataclass_fields__.keys() - {
            "logprobs",
            "detokenize",
            "prediction",
        }
        given = {name: getattr(self, name) for name in names}
        if len(self.logit_bias) > MAX_BIASES or not all(
            re.fullmatch("[0-9]{1,9}", token) for token in self.logit_bias
        ):
            raise RequestError(f"logit_bias takes up to {MAX_BIASES} token ids.", "logit_bias")
        given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        given |= {"max_tokens": self.token_limit, "structured_outputs": self.structure()}
        return SamplingParams(**given | changes)

    @property
    def token_limit(self) -> int | None:
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return None if limit == -1 else limit  # llama.cpp's way to say so.

    def structure(self) -> StructuredOutputsParams | None:
        """The form of output that the fields ask for, under any of their names."""
        asked = [pair for pair in self.structured_outputs.items() if pair[0] not in _ALWAYS_SO]
        for field, name in STRUCTURES.items():
            if getattr(self, field) != "" or field.startswith("guided"):  # Clients' blank boxes.
                asked.append((name, getattr(self, field)))
        if (form := self.response_format) and form.type != "text":
            schema = form.json_schema.schema if form.json_schema else form.schema
            if schema is None and form.type == "json_schema":
                raise RequestError("response_format lacks json_schema.schema.", "response_format")
            asked.append(("json_object", True) if schema is None else ("json", schema))
        asked = [(name, value) for name, value in asked if value is not None and value is not False]
        for name, _ in asked:
            if name not in StructuredOutputsParams.__dataclass_fields__:
                message = f"structured_outputs.{name:.40} is not implemented; leave it out."
                raise RequestError(message, "structured_outputs")
        if len(asked) > 1:
            raise RequestError("Ask for one form of structured output.", "response_format")
        return StructuredOutputsParams(**dict(asked)) if asked else None


class Templated(msgspec.Struct, kw_only=True):
    """What a chat template is given."""

    messages: list[Json] | None = None
    tools: list[Json] = []
    documents: list[Json] = []
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool = False

    def __post_init__(self) -> None:
        if len(self.messages or ()) > MAX_MESSAGES:
            raise ValueError(f"There are more than {MAX_MESSAGES} messages; drop the oldest")

    def prompt_for(self, llm: InternalLLM, params: SamplingParams) -> SeenPrompt:
        """A long one is refused early, unless `params` will truncate it."""
        return self._encode(llm, must_fit=True, is_truncated=bool(params.truncate_prompt_tokens))

    def token_ids(self, llm: InternalLLM) -> list[int]:
        """The prompt's token ids, for counting. They may be more than the context holds."""
        return self._encode(llm).token_ids

    def unused_fields(self, tokenizer: Tokenizer) -> list[str]:
        """The fields that this model ignores. Agents always send an effort, so it is allowed."""
        if self.reasoning_effort in (None, "none"):
            is_heeded = not (self.reasoning_effort and tokenizer.markup.ALWAYS_THINKS)
        else:
            is_heeded = any(map(tokenizer.template_reads, ("reasoning_effort", "thinking")))
        return [] if is_heeded else ["reasoning_effort"]

    def _encode(self, llm: InternalLLM, **options: bool) -> SeenPrompt:
        tokenizer = llm.engine.plan.target.tokenizer
        if self.documents and not tokenizer.template_reads("documents"):
            message = "This model's chat template takes no documents; put them in a message."
            raise RequestError(message, "documents")
        given = {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "tools": self.tools or None,
            "documents": self.documents or None,
        }
        variables: Json = {name: value for name, value in given.items() if value is not None}
        if effort := self.reasoning_effort:
            if tokenizer.markup.ALWAYS_THINKS and effort in ("none", "minimal"):
                effort = "low"
            variables["reasoning_effort"] = effort
            thinks = self.chat_template_kwargs.get("enable_thinking", effort != "none")
            variables["enable_thinking"] = thinks
        return llm.image_prompts.for_chat(
            self.messages or [],
            self.chat_template_kwargs | variables,
            add_special_tokens=self.add_special_tokens,
            **options,
        )


def settle_fields(given: Json) -> Json:
    """The fields under our own names, without those that are null or ask for nothing."""
    fields = {}
    for name, value in given.items():
        if value is None:
            continue
        if name in LACKING:
            if value not in LACKING[name]:
                remedy = "it is an option of the engine" if name in OPTION_TYPES else "leave it out"
                raise RequestError(f"{name} is not implemented in a request; {remedy}.", name)
        elif name not in ALIASES or given.get(ALIASES[name]) is None:
            is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**63
            fields[ALIASES.get(name, name)] = int(value) if is_whole else value
    return fields


def convert(fields: Json, kind: type[StructT]) -> StructT:
    """Checks the fields' types, and names the field in any error."""
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        place = re.search(r"`\$\.(\w+)|field `(\w+)", str(error))
        raise RequestError(f"{error!s:.300}.", place and (place[1] or place[2])) from None
