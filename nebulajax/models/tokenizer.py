"""Text to token ids and back, and chat templates."""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from nebulajax.errors import RequestError

Message = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    chat_template: str | None
    named_tokens: Mapping[str, str]  # `bos_token` and the like, which templates refer to.

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.backend.get_vocab()))

    def encode(self, text: str, context: int, *, add_special_tokens: bool = True) -> list[int]:
        """Refuses at once a text that could not fit in `context` tokens, however it were split."""
        if len(text) > context * self._longest_token:
            raise RequestError(
                f"The prompt has {len(text)} characters, but the context holds {context} tokens; "
                "shorten it, or raise max_model_len.",
                "prompt",
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The prompt has a lone surrogate at character {error.start}; send valid Unicode.",
                "prompt",
            ) from None
        # Unlike `encode`, the batch form releases the GIL, so a long prompt stalls no stream.
        batch = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return batch[0].ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.backend.decode(token_ids, skip_special_tokens=True)

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any], context: int
    ) -> list[int]:
        """The prompt for the assistant's next turn."""
        if self.chat_template is None:
            raise RequestError("This model has no chat template; send a plain prompt.", "messages")
        if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
            raise RequestError("A conversation must be a list of one or more messages.", "messages")
        names: dict[str, Any] = {"add_generation_prompt": True, "tools": None, "documents": None}
        names = {**self.named_tokens, **names, **variables}
        names["messages"] = [_flatten_content(message) for message in messages]
        try:
            text = _compile_template(self.chat_template).render(names)
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(
                f"The chat template refused the conversation: {error}", "messages"
            ) from None
        return self.encode(text, context, add_special_tokens=False)

    def first_difference(self, other: "Tokenizer") -> str | None:
        """Describes a token that the two map differently. Either may have extra ids at the end."""
        mine, theirs = (
            {token_id: token for token, token_id in each.backend.get_vocab().items()}
            for each in (self, other)
        )
        for token_id in sorted(mine.keys() & theirs.keys()):
            if mine[token_id] != theirs[token_id]:
                return f"id {token_id} is {mine[token_id]!r} and {theirs[token_id]!r}"
        return None


def _flatten_content(message: Message) -> Message:
    """Templates expect a string, and some silently drop any other content."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError('A message must be like {"role": "user", "content": "Hi"}.', "messages")
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError("A message's content must be a string or text parts.", "messages")
    return {**message, "content": content}


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.cache
def _compile_template(source: str) -> jinja2.Template:
    """Gives the template the environment that Hugging Face's templates are written for."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    # These tags mark the assistant's text for training, and render as what they enclose.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
    return environment.from_string(source)
