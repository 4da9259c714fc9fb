"""Trains a better draft for your target and your prompts. Run it again to resume.

nebulajax distill --config=cpu --prompts=traffic.jsonl --output=my-draft
"""

from pathlib import Path
from typing import Any

from absl import flags

from launch import common, prompt_flags
from nebulajax import ConfigError
from nebulajax.engine.settling import settle_config
from nebulajax.training.folder import PLOT
from nebulajax.training.run import Options, distill

_ENGINE_OPTIONS = common.define_engine_flags()
_PROMPT_FILE = prompt_flags.define_prompt_flags()
_TEMPLATE = prompt_flags.define_chat_flags()
_FOLDERS = [
    flags.DEFINE_string("output", None, "a new folder, which --draft_model then takes"),
    flags.DEFINE_string("export", None, "another, for the model alone in Hugging Face's form"),
    flags.DEFINE_string("answers", None, "an earlier --output, whose answers to use again"),
]
_OPTIONS: list[flags.FlagHolder[Any]] = [
    flags.DEFINE_enum("start", None, ["draft", "target"], "the draft, if there is one"),
    flags.DEFINE_enum(
        "head", None, ["dspark"], "train a new head of this kind, and no draft model"
    ),
    flags.DEFINE_integer("layers", None, "cut the start down to so many; or a head's, 2", 1),
    flags.DEFINE_integer("samples", None, "answers for each prompt; more if they are few", 1, 1024),
    flags.DEFINE_integer("max_prompt_tokens", 1024, "longer prompts are left out", 1),
    flags.DEFINE_integer("max_tokens", 128, "the most in an answer", 8),
    flags.DEFINE_float("temperature", 0, "that of your traffic", 0, 100),
    flags.DEFINE_float("epochs", 1, "passes over the answers", 1e-3, 1e4),
    flags.DEFINE_integer("batch_tokens", None, "in a step; 512 on a CPU, or else 2048", 1),
    flags.DEFINE_float(
        "learning_rate", None, "Adam's; by default it follows the weights", 1e-12, 1
    ),
    flags.DEFINE_float("checkpoint_every_s", 300, "the most training that a kill can lose", 0),
    flags.DEFINE_integer("seed", 0, "for the split, the answers and the order", 0, 2**31 - 1),
]
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def main() -> None:
    prompts = _PROMPT_FILE()
    engine = _ENGINE_OPTIONS()
    folders: dict[str, Any] = {
        flag.name: Path(flag.value).expanduser() if flag.value else None for flag in _FOLDERS
    }
    if not (prompts and folders["output"]):
        raise ConfigError("Name a file of --prompts, and an --output folder.")
    given = {flag.name: flag.value for flag in _OPTIONS}
    options = Options(**folders, **given, chat_template_kwargs=_TEMPLATE())
    config, machine = settle_config(engine.pop("config", None), engine, draft_to_come=True)
    try:
        report = distill(config, machine, prompts, options)
    except OSError as error:
        raise ConfigError(
            f"Cannot write the run ({error}). The same command goes on with it."
        ) from None
    if _JSON.value:
        common.print_json(report)
        return
    print(f"Measured on {report['held_out_prompts']} held-out prompts, at depth {report['depth']}:")
    common.print_table(report["drafts"])
    if fit := report.get("tokens_a_round_on_training_answers"):
        print(
            "Tokens a training round: {predicted:.2f} predicted, {served:.2f} served.".format_map(
                fit
            )
        )
    print(f"{report['verdict']}\nThe plot is {options.output / PLOT}.")
    if report["is_better"]:
        print(f"To use it: --draft_model={options.output}")


if __name__ == "__main__":
    common.run(main)
