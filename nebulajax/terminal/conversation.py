"""A conversation's turns, and one reply from its request to its figures."""

import asyncio
import contextlib
import time
from pathlib import Path

from nebulajax.images.sources import as_data_url, read_file
from nebulajax.terminal.models import ChatModel, Json
from nebulajax.terminal.views import ChatView

_STREAMED = {
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}


class Conversation:
    def __init__(self, model: ChatModel, view: ChatView, system: str | None, fields: Json) -> None:
        """`fields` go into every request."""
        self.model = model
        self.view = view
        self.system = system
        self.turns: list[Json] = []
        self.images: list[str] = []  # Data URLs, for the next message.
        self._fields = fields

    def attach(self, path: Path) -> None:
        """It raises `RequestError` unless the file is an image that can be read."""
        self.images.append(as_data_url(read_file(path)))

    def ask(self, text: str) -> None:
        """Shows the reply. After Ctrl-C or an error, the turn is kept if some answer had come."""
        images = [{"type": "image_url", "image_url": {"url": url}} for url in self.images]
        self.images = []
        parts = [*images, {"type": "text", "text": text}]
        turn = {"role": "user", "content": parts if images else text}
        opening = [{"role": "system", "content": self.system}] if self.system else []
        fields = self._fields | _STREAMED | {"messages": [*opening, *self.turns, turn]}
        reply = _Reply(self.view)
        self.view.begin()
        try:
            asyncio.run(reply.read(self.model, fields))
        finally:
            self.view.end()
            if reply.answer:
                self.turns += [turn, {"role": "assistant", "content": reply.answer}]
            if figures := reply.figures():
                self.view.note(figures)


class _Reply:
    def __init__(self, view: ChatView) -> None:
        self.answer = ""
        self._view = view
        self._finish_reason: str | None = None
        self._usage: Json = {}
        self._asked_s = time.monotonic()
        self._first_s = 0.0
        self._last_s = 0.0
        self._first_tokens = 1

    async def read(self, model: ChatModel, fields: Json) -> None:
        async with contextlib.aclosing(model.chunks(fields)) as chunks:
            async for chunk in chunks:
                self._usage = chunk.get("usage") or self._usage
                for choice in chunk["choices"]:
                    self._take(choice)

    def _take(self, choice: Json) -> None:
        said = choice["delta"]
        reasoning = said.get("reasoning") or said.get("reasoning_content")
        content = said.get("content")
        self._finish_reason = choice.get("finish_reason")
        self._last_s = time.monotonic()
        if not self._first_s and (reasoning or content):
            self._first_s = self._last_s
            self._first_tokens = self._usage.get("completion_tokens", 1)
        if reasoning:
            self._view.write("reasoning", reasoning)
        if content:
            self.answer += content
            self._view.write("content", content)

    def figures(self) -> str:
        """Those that the server has given."""
        tokens = self._usage.get("completion_tokens")
        if not (tokens and self._first_s):
            return ""
        parts = [f"{tokens} tokens"]
        if tokens > self._first_tokens and self._last_s > self._first_s:
            rate = (tokens - self._first_tokens) / (self._last_s - self._first_s)
            parts.append(f"{rate:.1f} tokens/s")
        details = self._usage.get("completion_tokens_details") or {}
        if (accepted := details.get("accepted_prediction_tokens")) is not None:
            # The target adds one token of its own to a round.
            parts.append(f"{tokens / max(tokens - accepted, 1):.1f} tokens a round")
        parts.append(f"first after {self._first_s - self._asked_s:.2f} s")
        if self._finish_reason in (None, "length"):
            parts.append("cut off at the limit" if self._finish_reason else "stopped")
        return ", ".join(parts)
