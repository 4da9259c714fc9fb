"""Calculates the share of a card's time that goes to padding, over simulated chats.

nebulajax bench-padding --config=h100
"""

from absl import flags

from launch import common
from nebulajax.hardware.cards import CARDS
from nebulajax.text.progress import progress
from nebulajax.tools.bench.padding import CHAT_TOKENS, replay
from nebulajax.tools.check.run import plan_absent

_ENGINE_OPTIONS = common.define_engine_flags()
_CARDS = flags.DEFINE_list("cards", [], f"one kind, or each device's: {', '.join(CARDS)}")
_CONCURRENCY = flags.DEFINE_multi_integer(
    "concurrency", [1, 8, 32, 64, 128, 256], "chats at once; give it again for another run", 1, 4096
)
_PROMPT_TOKENS = flags.DEFINE_integer("prompt_tokens", CHAT_TOKENS[0], "their mean", 2)
_MAX_TOKENS = flags.DEFINE_integer("max_tokens", CHAT_TOKENS[1], "the mean of an answer's", 2)
_ACCEPTANCE = flags.DEFINE_float("acceptance", 0.7, "a proposal's chance", 0, 1)
_SEED = flags.DEFINE_integer("seed", 0, "for the random draws", 0, 2**31 - 1)
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def main() -> None:
    options = _ENGINE_OPTIONS()
    plan = plan_absent(options.pop("config", None), options, _CARDS.value)
    means = _PROMPT_TOKENS.value, _MAX_TOKENS.value
    results = {
        f"{chats} at once": replay(plan, chats, means, _ACCEPTANCE.value, _SEED.value)
        for chats in progress("Replaying", _CONCURRENCY.value)
    }
    if _JSON.value:
        return common.print_json({"kind": "calculated", "results": results})
    print("Calculated from the card's roofline, over simulated chats. A card is slower.")
    return common.print_table(results)


if __name__ == "__main__":
    common.run(main)
