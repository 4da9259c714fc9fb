"""Measures a config's job times and transfer rates on this machine, into a profile.

nebulajax profile --config=cpu --output=profile.json
"""

import msgspec
from absl import flags

from launch import common
from nebulajax.engine.settling import settle_config
from nebulajax.planning.profiles import write_profile
from nebulajax.tools.bench.profiling import measure_profile

_ENGINE_OPTIONS = common.define_engine_flags()
_OUTPUT = flags.DEFINE_string("output", "profile.json", "the file to write")
_JSON = flags.DEFINE_bool("json", False, "print the profile as one JSON object")


def main() -> None:
    path = common.output_path(_OUTPUT.value)
    options = _ENGINE_OPTIONS()
    profile = measure_profile(*settle_config(options.pop("config", None), options))
    if path:
        write_profile(profile, path)
    if _JSON.value:
        return common.print_json(msgspec.to_builtins(profile))
    columns = {}
    for title, model in (("draft", profile.draft), ("target", profile.target)):
        if model:
            columns[f"{title}, measured"] = {
                "pass_ms": {point.tokens: point.ms for point in model.decode},
                "prefill_ms": {point.tokens: point.ms for point in model.prefill},
                "context_token_ns": model.context_token_ns,
                "restore_gb_per_s": model.restore_gb_per_s,
                "write_back_gb_per_s": model.write_back_gb_per_s,
                "restore_slowdown_%": {
                    f"{s.mib:.0f}MiB": s.restore_percent for s in model.slowdowns
                },
                "write_back_slowdown_%": {
                    f"{s.mib:.0f}MiB": s.write_back_percent for s in model.slowdowns
                },
            }
    return common.print_table(columns)


if __name__ == "__main__":
    common.run(main)
