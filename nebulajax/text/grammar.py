"""Structured output: turns what a request asks for into a grammar for llguidance, and checks it."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import llguidance

from nebulajax.errors import RequestError
from nebulajax.params import StructuredOutputsParams

MAX_GRAMMAR_BYTES = 128 << 10
LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # Which would quote the output.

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


def json_rule(schema: Mapping[str, Any] | str) -> str:
    """The Lark for a JSON value."""
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        # Its own options could make llguidance skip keywords, and so break the schema.
        return "%json " + json.dumps({**parsed, "x-guidance": _SPACING}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The schema is not a JSON object ({error}).", "schema") from None


def make_grammar(
    asked: StructuredOutputsParams, before: str, tokens: llguidance.LLTokenizer | None
) -> str:
    """`before` is the Lark for what may come first, such as reasoning."""
    if tokens is None:
        raise RequestError("Structured output does not work with this model's tokenizer.")
    if asked.regex is not None:
        lark = "start: /" + llguidance.regex_to_lark(asked.regex, "") + "/"
    elif asked.choice is not None:
        lark = "start: " + " | ".join(json.dumps(each) for each in asked.choice)
    elif asked.grammar is not None:
        lark = asked.grammar
    else:
        lark = "start: " + json_rule({"type": "object"} if asked.json is None else asked.json)
    if len(lark) > MAX_GRAMMAR_BYTES:
        raise RequestError(
            f"The schema or grammar is above {MAX_GRAMMAR_BYTES >> 10} KiB.", "schema"
        )
    outer = f"{_NO_FORCING}\nstart: {before} @answer"
    parts = [{"lark_grammar": outer}, {"name": "answer", "lark_grammar": lark}]
    grammar = json.dumps({"grammars": parts})
    matcher = llguidance.LLMatcher(tokens, grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    if matcher.is_error():
        reason = matcher.get_error().strip().split("\n")[0]
        raise RequestError(f"The schema or grammar cannot be used: {reason:.300}", "schema")
    return grammar
