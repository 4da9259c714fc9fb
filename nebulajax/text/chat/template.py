"""One chat template, which transformers runs in a sandbox."""

import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from nebulajax.text.chat.images import as_parts, has_images
from nebulajax.text.chat.marks import Marks
from nebulajax.text.chat.messages import MISTRAL_ID_LENGTH, REASONING_FIELDS, Call, ChatMessage
from nebulajax.text.markups import markup_of

Variables = Mapping[str, Any]
ReasoningForm = Literal["fields", "blocks", "inline"]

QUESTION = [ChatMessage("user", "Hi")]

_SPLICE = f"_{secrets.token_hex(8)}_"
_SPLICE_POINT = re.compile(rf"{_SPLICE}(\d+)_")
_LONGEST_CALL_HEAD = 40  # Characters between the start of a turn's calls and the first name.


def example_tool(name: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"at": {"type": "string", "description": "Where"}}}
    function = {"name": name, "description": "Looks", "parameters": schema}
    return {"type": "function", "function": function}


class ChatTemplate:
    def __init__(self, loaded: Any, source: str) -> None:
        """`loaded` is transformers' tokenizer, and `source` one of its templates."""
        self.markup = markup_of(loaded.chat_template)
        # If so, transformers must tokenize as it renders, and the text cannot be changed after.
        self.escapes_control_tokens = bool(getattr(loaded, "sanitize_control_tokens", False))
        self._apply = functools.partial(
            loaded.apply_chat_template, chat_template=source, return_dict=False
        )

    def render(self, messages: Sequence[ChatMessage], variables: Variables) -> str:
        """It raises whatever the template does."""
        return self._render(messages, variables, self.reasoning_form)

    def try_render(self, messages: Sequence[ChatMessage], variables: Variables) -> str | None:
        """None if the template refuses."""
        try:
            return self.render(messages, variables)
        except Exception:  # A template may raise anything.
            return None

    def tokenize(self, messages: Sequence[ChatMessage], variables: Variables) -> list[int]:
        return self._apply(self._turns(messages, self.reasoning_form), tokenize=True, **variables)

    @functools.cached_property
    def shows_tools(self) -> bool:
        name = Marks().new()
        return name in (self.try_render(QUESTION, {"tools": [example_tool(name)]}) or "")

    @functools.cached_property
    def needs_tools(self) -> bool:
        """Whether it was written for tools alone, and fails without a list of them."""
        is_refused = self.try_render(QUESTION, {}) is None
        return is_refused and self.try_render(QUESTION, {"tools": []}) is not None

    @functools.cached_property
    def reasoning_form(self) -> ReasoningForm:
        """Where it reads a message's reasoning. With no such place, it goes back into the text."""
        thought = Marks().new()
        answer = ChatMessage("assistant", "Yes", thought)
        call_id = "a" * MISTRAL_ID_LENGTH
        call = ChatMessage("assistant", "", thought, (Call("look", {}, call_id),))
        result = ChatMessage("tool", "Done", call_id=call_id)
        forms: tuple[ReasoningForm, ...] = ("fields", "blocks")
        for form in forms:
            for messages in ([*QUESTION, answer], [*QUESTION, call, result]):
                try:
                    prompt = self._render(messages, {}, form)
                except Exception:
                    continue
                is_printed_raw = re.search(rf"""thinking["']: ?["']{thought}""", prompt)
                if thought in prompt and not is_printed_raw:
                    return form
        return "inline"

    def _render(
        self, messages: Sequence[ChatMessage], variables: Variables, form: ReasoningForm
    ) -> str:
        prompt = self._apply(self._turns(messages, form), tokenize=False, **variables)
        return self._with_spliced_texts(prompt, messages)

    def _turns(self, messages: Sequence[ChatMessage], form: ReasoningForm) -> list[dict[str, Any]]:
        turns = [_as_turn(message, at, form) for at, message in enumerate(messages)]
        for turn in turns:
            if isinstance(content := turn["content"], str):
                shows_image = turn["role"] == "user" and has_images(content) and self._shows_images
                if shows_image or self._needs_parts:
                    turn["content"] = as_parts(content)
        return turns

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Whether it loses a content that is a string, as the first ones for images do."""
        text = Marks().new()
        return text not in self._asking(text) and text in self._asking(as_parts(text))

    @functools.cached_property
    def _shows_images(self) -> bool:
        parts = as_parts(text := Marks().new())
        prompt = self._asking([{"type": "image"}, *parts])
        is_printed_raw = re.search(r"""type["']""", prompt)
        return text in prompt and prompt != self._asking(parts) and not is_printed_raw

    def _asking(self, content: Any) -> str:
        """The prompt for one message, or nothing if the template refuses it."""
        try:
            return self._apply([{"role": "user", "content": content}], tokenize=False)
        except Exception:  # A template may raise anything.
            return ""

    def _with_spliced_texts(self, prompt: str, messages: Sequence[ChatMessage]) -> str:
        """Puts each text that the template had no place for before its calls, as a model does."""
        waiting = {at for at, message in enumerate(messages) if message.is_text_spliced}
        pieces = _SPLICE_POINT.split(prompt)
        spliced = []
        for before, number in zip(pieces[:-1:2], map(int, pieces[1::2]), strict=True):
            if number in waiting:  # A result may repeat the name of its call.
                waiting.remove(number)
                message = messages[number]
                nearest = len(before) - len(message.calls[0].name) - _LONGEST_CALL_HEAD
                start = before.rindex(self.markup.CALLS_START, max(nearest, 0))
                text = self.markup.TEXT_BEFORE_CALLS.format(message.content)
                before = before[:start] + text + before[start:]
            spliced.append(before)
        return "".join(spliced) + pieces[-1]


def _as_turn(message: ChatMessage, number: int, form: ReasoningForm) -> dict[str, Any]:
    """As templates expect it. Content is a string, since some silently drop any other."""
    turn = {**message.other_fields, "role": message.role, "content": message.content}
    if message.call_id is not None:
        turn["tool_call_id"] = message.call_id
    if message.calls:
        turn["tool_calls"] = list(map(_as_tool_call, message.calls))
    if message.is_text_spliced:
        turn["content"] = ""
        turn["tool_calls"][0]["function"]["name"] += f"{_SPLICE}{number}_"
    if message.reasoning and form == "blocks":
        thinking = {"type": "thinking", "thinking": message.reasoning}
        turn["content"] = [thinking, {"type": "text", "text": turn["content"]}]
    elif message.reasoning:
        turn |= dict.fromkeys(REASONING_FIELDS, message.reasoning)
    return turn


def _as_tool_call(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {
        "type": "function",
        **({} if call.id is None else {"id": call.id}),
        "function": function,
    }
