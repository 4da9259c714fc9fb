"""Times a server's first token after an image, and what the encoding costs a running stream."""

import itertools
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
from PIL import Image

from nebulajax.errors import EngineError, one_line
from nebulajax.images.files import as_file
from nebulajax.images.sources import as_data_url
from nebulajax.tools.bench.turns import Facts, seconds_for

_CALM_TOKENS = 40


def unseen(image: Image.Image) -> str:
    """As a data URL, with a change that no cache has met."""
    changed = image.copy()
    changed.paste(Image.frombytes("RGB", (8, 8), os.urandom(3 * 8 * 8)))
    return as_data_url(as_file(changed))


class SeeingServer:
    def __init__(self, url: str) -> None:
        base_url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._http = httpx.Client(base_url=base_url, timeout=600, trust_env=False)
        self._model = self._request("GET", "models")["data"][0]["id"]
        self.prompt_tokens = 0

    def first_token_s(self, image_url: str, question: str = "Describe this image.") -> float:
        image = {"type": "image_url", "image_url": {"url": image_url}}
        body = self._chat([image, {"type": "text", "text": question}], max_tokens=1)

        def ask() -> None:
            usage = self._request("POST", "chat/completions", body)["usage"]
            self.prompt_tokens = usage["prompt_tokens"]

        return seconds_for(ask)

    def stream_beside(self, image_url: str) -> Facts:
        """The gaps in one stream, before another client sends an image and until it is answered."""
        body = self._chat("Tell a long story.", max_tokens=4000, ignore_eos=True, stream=True)
        arrivals_s: list[float] = []
        asking = None
        with (
            ThreadPoolExecutor(1) as other_client,
            self._http.stream("POST", "chat/completions", json=body) as reply,
        ):
            for _ in filter(None, reply.iter_lines()):
                arrivals_s.append(time.perf_counter())
                if len(arrivals_s) == _CALM_TOKENS:
                    asking = other_client.submit(self.first_token_s, image_url)
                if asking and asking.done():
                    break
        if not asking:
            raise EngineError(f"The stream ended early, with status {reply.status_code}.")
        gaps_ms = [1000 * (later - sooner) for sooner, later in itertools.pairwise(arrivals_s)]
        return {
            "first_token_s": asking.result(),
            "gap_before_ms": statistics.mean(gaps_ms[2 : _CALM_TOKENS - 1]),
            "gap_ms": statistics.mean(gaps_ms[_CALM_TOKENS - 1 :]),
            "longest_gap_ms": max(gaps_ms[_CALM_TOKENS - 1 :]),
        }

    def _chat(self, content: Any, **fields: Any) -> dict[str, Any]:
        messages = [{"role": "user", "content": content}]
        return {"model": self._model, "messages": messages, "temperature": 0, **fields}

    def _request(self, method: str, route: str, body: Any = None) -> Any:
        try:
            return self._http.request(method, route, json=body).raise_for_status().json()
        except httpx.HTTPError as error:
            raise EngineError(f"Cannot use {self._http.base_url}: {one_line(error)}") from None
