"""Tokenizes a prompt that may have images, and checks those, before any work starts."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nebulajax.config import Config
from nebulajax.errors import RequestError, one_line
from nebulajax.images.files import checked_size
from nebulajax.images.sources import ImageSources
from nebulajax.models.encoders.vision import Layout, TokenRun
from nebulajax.models.loading.tower_checkpoint import OpenTower
from nebulajax.planning.plan import Plan
from nebulajax.planning.vision import Eyes
from nebulajax.protocol.images import DIGEST_BYTES, ImageSpan
from nebulajax.text.chat.images import ImagePlace, split_at_images, take_images
from nebulajax.text.chat.messages import Turn


class PlacedImage(NamedTuple):
    content: bytes  # Of its file.
    digest: bytes
    spans: list[ImageSpan]


class SeenPrompt(NamedTuple):
    token_ids: list[int]
    images: Sequence[PlacedImage] = ()


class _Image(NamedTuple):
    content: bytes
    layout: Layout


class ImagePrompts:
    """Its methods are safe from any thread. Their `options` are those of `Tokenizer.encode`."""

    def __init__(self, plan: Plan, config: Config, eyes: Eyes, sources: ImageSources) -> None:
        self._tokenizer = plan.target.tokenizer
        self._context = plan.context
        self._most_images = config.max_images
        self._eyes = eyes
        self._sources = sources
        self._fingerprint = f"{eyes.tower and eyes.tower.fingerprint} {config.dtype}".encode()

    @property
    def can_see(self) -> bool:
        return self._eyes.tower is not None

    def for_chat(
        self, turns: Sequence[Turn], variables: Mapping[str, Any], **options: bool
    ) -> SeenPrompt:
        marked, sources = take_images(turns) if self.can_see else (turns, [])
        if not sources:
            try:
                tokens = self._tokenizer.encode_chat(turns, variables, self._context, **options)
            except RequestError as error:
                raise (self._blind() if error.param == "image" else error) from None
            return SeenPrompt(tokens)
        places, end = split_at_images(self._tokenizer.render_chat(marked, variables).text)
        if {place.number for place in places} != set(range(len(sources))):
            raise RequestError("The chat template leaves out a message with an image.", "messages")
        return self._laid_out(places, end, sources, **{"add_special_tokens": False} | options)

    def for_text(self, text: Any, media: Any, **options: bool) -> SeenPrompt:
        """`media` is vLLM's `multi_modal_data`. The text has the model's placeholder for each."""
        if not isinstance(media, Mapping) or set(media) != {"image"} or not isinstance(text, str):
            message = 'multi_modal_data must be like {"image": ...}, beside a prompt that is text.'
            raise RequestError(message, "prompt")
        sources = media["image"] if isinstance(media["image"], list | tuple) else [media["image"]]
        placeholder = self._tower().vision.PLACEHOLDER
        *befores, end = text.split(placeholder)
        if len(befores) != len(sources):
            raise RequestError(
                f"The prompt has {placeholder} {len(befores)} times, for {len(sources)} images; "
                "write it once for each.",
                "prompt",
            )
        places = [ImagePlace(text + placeholder, n, True) for n, text in enumerate(befores)]
        return self._laid_out(places, end, sources, **options)

    def _tower(self) -> OpenTower:
        if not self._eyes.tower:
            raise self._blind()
        return self._eyes.tower

    def _blind(self) -> RequestError:
        return RequestError(f"This model takes no images: {self._eyes.why_none}.", "image")

    def _laid_out(
        self, places: list[ImagePlace], end: str, sources: Sequence[Any], **options: bool
    ) -> SeenPrompt:
        """Texts are tokenized apart, which changes nothing beside an image's special tokens."""
        vision = self._tower().vision
        images = self._read(sources, must_fit=options.get("must_fit", False))
        image_token = self._tokenizer.backend.token_to_id(vision.IMAGE_TOKEN) or 0
        if image_token >= vision.text.vocab_size:  # A converter has left its row out.
            image_token = 0
        is_whole = bool((use := vision.seeing(vision.text).images) and use.whole_tokens)
        token_ids: list[int] = []
        placed = []
        text = ""

        def add_text() -> None:
            settings = options | ({"add_special_tokens": False} if token_ids else {})
            token_ids.extend(self._tokenizer.encode(text, self._context, **settings))

        for before, number, is_written in places:
            before += "" if is_written else vision.WRITTEN.format(vision.PLACEHOLDER)
            opening, found, closing = before.rpartition(vision.PLACEHOLDER)
            if not found:
                raise RequestError("The chat template has no place for an image.", "messages")
            content, layout = images[number]
            digest = _digest(self._fingerprint, content)
            spans: list[ImageSpan] = []
            text += opening
            for piece in [*layout, closing]:
                if isinstance(piece, str):
                    text += piece
                    continue
                add_text()
                text = ""
                start = len(token_ids)
                token_ids += [image_token] * piece.tokens
                own_digest = _digest(digest, b"%d" % len(spans))
                spans.append(ImageSpan(start, len(token_ids), own_digest, piece.columns, is_whole))
            placed.append(PlacedImage(content, digest, spans))
        text += end
        add_text()
        if placed and placed[-1].spans[-1].end == len(token_ids):
            raise RequestError("The prompt ends with an image; add some text after it.", "prompt")
        return SeenPrompt(token_ids, placed)

    def _read(self, sources: Sequence[Any], *, must_fit: bool) -> list[_Image]:
        if len(sources) > self._most_images:
            message = f"The prompt has {len(sources)} images, and max_images={self._most_images}."
            raise RequestError(message, "image")
        images = []
        tokens = 0
        for number, content in enumerate(self._sources.read_all(sources), 1):
            try:
                layout = self._tower().vision.layout(*checked_size(content))
            except ValueError as error:
                which = f"Image {number}: " if len(sources) > 1 else ""
                raise RequestError(which + one_line(error), "image") from None
            images.append(_Image(content, layout))
            tokens += sum(piece.tokens for piece in layout if isinstance(piece, TokenRun))
            if must_fit and tokens > self._context:  # The rest need not be decoded.
                raise self._tokenizer.too_long(self._context, f"{tokens} tokens of images")
        return images


def _digest(key: bytes, content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=DIGEST_BYTES, key=key).digest()
