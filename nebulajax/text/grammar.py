"""Structured output: turns what a request asks for into a grammar for llguidance, and tries it.

llguidance may overflow its stack or run for long, so only `engine.grammar_process` makes grammars.
"""

import dataclasses
import json
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from nebulajax.errors import RequestError, one_line
from nebulajax.params import StructuredOutputsParams
from nebulajax.text.json_schema import restated

MAX_GRAMMAR_BYTES = 128 << 10
MAX_BRANCHES = 8192
TRIAL_STACK_BYTES = 4 << 20  # A worker's is far larger.

_TRIAL_STEPS = 24
# Verbose errors would quote the output.
_LIMITS = llguidance.LLParserLimits(max_items_in_row=MAX_BRANCHES, verbose_errors=False)
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}

# A model that may write any amount of white space sometimes writes nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Or fixed text would be forced as the tokenizer spells it, even with a tag's token that it forbids.
_NO_FORCING = '%llguidance {"no_forcing": true}'


@dataclasses.dataclass(frozen=True, kw_only=True)
class Vocabulary:
    tokenizer_json: str = dataclasses.field(repr=False)
    size: int
    eos_token_ids: tuple[int, ...]

    def load(self) -> llguidance.LLTokenizer | None:
        """None for a kind of tokenizer that llguidance does not know, or one with no EOS."""
        if not self.eos_token_ids:
            return None
        try:
            return llguidance.LLTokenizer(self.tokenizer_json, self.size, list(self.eos_token_ids))
        except ValueError:
            return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Form(StructuredOutputsParams):
    """An answer in one of the usual forms, or a call of one of `functions`, or either."""

    functions: Sequence[tuple[str, Any]] = ()  # Each one's name, and the schema of its arguments.
    may_repeat: bool = False
    # As in `Markup`, with the tokens of those of its tags that have one.
    call_form: tuple[str, str, str] = ("", "", "")
    calls_form: tuple[str, str | None, str] = ("", None, "")
    before_answer: str = ""
    tag_ids: dict[str, int] = dataclasses.field(default_factory=dict)
    before: str = ""  # The Lark for what may come first, such as reasoning.

    def __post_init__(self) -> None:
        pass


class Grammar(NamedTuple):
    """In llguidance's form. Each is empty if there is none."""

    whole: str = ""
    # Where the model may call or answer. A mask alone would decide for it: with its prose ruled
    # out, a call's tag beats the answer's brace, and it would call for ever.
    answer_only: str = ""


def new_matcher(tokens: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    return llguidance.LLMatcher(tokens, grammar, log_level=0, limits=_LIMITS)


def error_of(matcher: llguidance.LLMatcher) -> str:
    reason = matcher.get_error().strip().split("\n")[0][:300]
    if "Current row has" in reason:
        return f"it has over {MAX_BRANCHES} ways to go on at one place, as optional keys give it."
    return reason


def make_grammar(form: Form, tokens: llguidance.LLTokenizer | None) -> Grammar:
    if tokens is None:
        raise RequestError("Structured output does not work with this model's tokenizer.")
    try:
        larks = {"answer": _answer(form), "calls": _calls(form)}
    except (
        Exception
    ) as error:  # The converter has no kind of its own, and a schema may be anything.
        raise _unusable(one_line(error)) from None
    parts = [{"name": name, "lark_grammar": lark} for name, lark in larks.items() if lark]
    if sum(len(part["lark_grammar"]) for part in parts) > MAX_GRAMMAR_BYTES:
        raise _unusable(f"it is above {MAX_GRAMMAR_BYTES >> 10} KiB.")

    def either(choices: list[dict[str, str]], before: str) -> str:
        headers = {"answer": as_lark(form.before_answer, form.tag_ids), "calls": ""}
        rules = " | ".join(f"{headers[part['name']]} @{part['name']}" for part in choices)
        outer = f"{_NO_FORCING}\nstart: {before} ({rules})"
        return json.dumps({"grammars": [{"lark_grammar": outer}, *choices]})

    _try_out(new_matcher(tokens, either(parts, "")))
    answer_only = either(parts[:1], form.before) if len(parts) > 1 else ""
    return Grammar(either(parts, form.before), answer_only)


def _try_out(matcher: llguidance.LLMatcher) -> None:
    """Writes a few tokens at random, since some grammars prove too hard only once they begin."""
    pick = random.Random(0)
    for _ in range(_TRIAL_STEPS):
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_error():
            raise _unusable(error_of(matcher))
        if matcher.is_stopped() or not allowed:
            return
        skipped = pick.randrange(allowed.bit_length())
        rest = allowed >> skipped
        matcher.consume_token(skipped + (rest & -rest).bit_length() - 1)


def _answer(form: Form) -> str:
    if form.regex is not None:
        return "start: /" + llguidance.regex_to_lark(form.regex, "dws") + "/"  # In ASCII.
    if form.choice is not None:  # As one lexeme, which is one way to go on however many there are.
        return "start: CHOICE\nCHOICE: " + " | ".join(map(_literal, form.choice))
    if form.grammar is not None:
        return any_to_lark(form.grammar) if "::=" in form.grammar else form.grammar or " "
    if form.json is not None:
        return "start: " + _json_rule(form.json)
    return "start: " + _json_rule({"type": "object"}) if form.json_object else ""


def _calls(form: Form) -> str:
    if not form.functions:
        return ""
    opening, middle, closing = form.call_form
    functions = [
        as_lark(opening + _literal(name)[1:-1] + middle, form.tag_ids)
        + " "
        + _json_rule({"type": "object"} | (schema or _NO_ARGUMENTS))
        for name, schema in form.functions
    ]
    before, between, after = form.calls_form
    first = as_lark(before, form.tag_ids)
    again = as_lark(closing + (between or ""), form.tag_ids)
    more = f"({again} call)*" if form.may_repeat and between is not None else ""
    last = as_lark(closing + after, form.tag_ids)
    return f"start: {first} call {more} {last}\ncall: {' | '.join(functions)}"


def as_lark(text: str, tag_ids: Mapping[str, int]) -> str:
    """Fixed text, in which a tag that has a token is that token."""
    pieces = re.split(f"({'|'.join(map(re.escape, tag_ids))})", text) if tag_ids else [text]
    return " ".join(f"<[{tag_ids[e]}]>" if e in tag_ids else _literal(e) for e in pieces if e)


def _json_rule(schema: Mapping[str, Any] | str) -> str:
    try:
        parsed = {**(json.loads(schema) if isinstance(schema, str) else schema)}
    except (TypeError, ValueError) as error:
        raise ValueError(f"it is not a JSON object ({error}).") from None
    if (plain := restated(parsed)) is False:
        raise ValueError("nothing satisfies it.")
    return "%json " + json.dumps(plain | {"x-guidance": _SPACING}, allow_nan=False)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _unusable(reason: str) -> RequestError:
    return RequestError(f"The schema or grammar cannot be used: {reason}", "schema")
