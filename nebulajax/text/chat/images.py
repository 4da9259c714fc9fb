"""Carries a conversation's images through its template, as marks in the text.

So all that fits a conversation to a template works on strings, and no user's text can pass for an
image, whatever special tokens it spells.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from nebulajax.errors import RequestError

IMAGE_PARTS = ("image_url", "image", "input_image", "image_pil")

_SECRET = f"_{secrets.token_hex(8)}_"
_MARK = re.compile(rf"{_SECRET}(\d+)(_|!)")
_MARK_BETWEEN_PARTS = re.compile(rf"\n?{_SECRET}(\d+)_\n?")  # Parts are joined by newlines.


class ImagePlace(NamedTuple):
    before: str  # The text since the last one.
    number: int
    is_written: bool  # Whether the template has written its own tokens for it.


def take_images(turns: Any) -> tuple[Any, list[Any]]:
    """The turns with a mark for each image, and the images' sources. It leaves the malformed."""
    sources: list[Any] = []

    def marked(part: Any) -> Any:
        if not (isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS):
            return part
        sources.append(_source_of(part))
        return {"type": "text", "text": f"{_SECRET}{len(sources) - 1}_"}

    def with_marks(turn: Any) -> Any:
        has_parts = isinstance(turn, Mapping) and isinstance(turn.get("content"), list)
        return {**turn, "content": list(map(marked, turn["content"]))} if has_parts else turn

    return list(map(with_marks, turns)) if isinstance(turns, list | tuple) else turns, sources


def has_images(content: str) -> bool:
    return _SECRET in content


def as_parts(content: str) -> list[dict[str, str]]:
    """As a template takes them. Each image's mark follows it, to show where it went."""
    text, *rest = _MARK_BETWEEN_PARTS.split(content)
    parts = [_text_part(text)] if text or not rest else []
    for number, text in zip(rest[::2], rest[1::2], strict=True):
        parts += [{"type": "image"}, _text_part(f"{_SECRET}{number}!")]
        parts += [_text_part(text)] if text else []
    return parts


def split_at_images(prompt: str) -> tuple[list[ImagePlace], str]:
    """Each image's place, and the text after the last."""
    *pieces, end = _MARK.split(prompt)
    places = zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True)
    return [ImagePlace(text, int(number), kind == "!") for text, number, kind in places], end


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _source_of(part: Mapping[str, Any]) -> Any:
    """OpenAI, vLLM and transformers each have their own names for it."""
    for name in ("image_url", "image_pil", "image", "url"):
        source = part.get(name)
        if (source := source.get("url") if isinstance(source, Mapping) else source) is not None:
            return source
    raise RequestError("An image has no URL; no file is stored here to name by an id.", "image")
