"""A file for each way in which models mark their reasoning and their calls of tools."""

from nebulajax.text.markups.base import Markup
from nebulajax.text.markups.deepseek import DeepSeek
from nebulajax.text.markups.gemma import Gemma
from nebulajax.text.markups.harmony import Harmony
from nebulajax.text.markups.json_lists import Granite, Phi
from nebulajax.text.markups.llama import Llama
from nebulajax.text.markups.mistral import Mistral
from nebulajax.text.markups.qwen import Qwen

_MARKUPS = (Harmony(), Gemma(), Mistral(), DeepSeek(), Qwen(), Phi(), Granite(), Llama())


def markup_of(template: str | dict[str, str] | None) -> Markup:
    """The chat template decides, since models of one family differ. With no sign, it is Qwen's."""
    text = "".join(template.values()) if isinstance(template, dict) else template or ""
    return next((each for each in _MARKUPS if each.SIGN in text), Qwen())
