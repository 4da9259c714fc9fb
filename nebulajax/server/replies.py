"""The shapes of replies, streamed and whole, for completions and chat."""

import time
import uuid
from typing import Any

from nebulajax.outputs import Delta

Json = dict[str, Any]


def error_body(message: str, status: int, param: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


class Reply:
    """Gathers one request's deltas."""

    def __init__(self, *, chat: bool, model: str, prompts: list[list[int]], n: int) -> None:
        self._chat, self._n = chat, n
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens, self._completion_tokens = sum(map(len, prompts)), 0
        self._cached_tokens = [0] * len(prompts)
        self._texts = [""] * (len(prompts) * n)
        self._reasons: list[str | None] = [None] * len(self._texts)

    def add(self, delta: Delta) -> Json | None:
        """Returns the chunk to stream, unless the delta has nothing to show yet."""
        index = delta.prompt_index * self._n + delta.index
        is_first = not self._texts[index]
        self._texts[index] += delta.text
        self._reasons[index] = delta.finish_reason
        self._completion_tokens += len(delta.token_ids)
        if delta.index == 0:
            self._cached_tokens[delta.prompt_index] = delta.num_cached_tokens
        if not delta.text and not delta.finish_reason:
            return None
        # The role goes with the first text: alone, it would fake the time to first token.
        role = {"role": "assistant"} if is_first else {}
        content = {"delta": role | {"content": delta.text}} if self._chat else {"text": delta.text}
        return self._envelope([self._choice(index, content)], streamed=True)

    def usage_chunk(self) -> Json:
        return self._envelope([], streamed=True) | self._usage()

    def whole(self) -> Json:
        choices = [
            self._choice(
                index,
                {"message": {"role": "assistant", "content": text}}
                if self._chat
                else {"text": text},
            )
            for index, text in enumerate(self._texts)
        ]
        return self._envelope(choices, streamed=False) | self._usage()

    def _choice(self, index: int, content: Json) -> Json:
        return {"index": index, **content, "logprobs": None, "finish_reason": self._reasons[index]}

    def _envelope(self, choices: list[Json], *, streamed: bool) -> Json:
        chat_kind = "chat.completion.chunk" if streamed else "chat.completion"
        kind = chat_kind if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices}

    def _usage(self) -> Json:
        return {
            "usage": {
                "prompt_tokens": self._prompt_tokens,
                "completion_tokens": self._completion_tokens,
                "total_tokens": self._prompt_tokens + self._completion_tokens,
                "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens)},
            }
        }
