"""Overloads a server while its workers are killed, and checks every reply.

nebulajax soak --minutes=30
nebulajax soak --minutes=2 --load=0.5 --kill_every_s=15    # The pause that a kill costs.
"""

import asyncio
import sys

from absl import flags

from launch import common
from nebulajax.text.progress import progress
from nebulajax.tools.local_server import local_server
from nebulajax.tools.soak import Soak

_ENGINE_OPTIONS = common.define_engine_flags()
_MINUTES = flags.DEFINE_float("minutes", 30, "how long requests keep arriving", 0.01)
_LOAD = flags.DEFINE_float("load", 10, "their rate, over what the server can take", 0.01)
_KILL_EVERY_S = flags.DEFINE_float("kill_every_s", 60, "between kills, of each worker in turn", 1)
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")

_DEFAULTS = {"config": "tiny", "draft_workers": 2, "target_workers": 2, "depth": 4}
_DEFAULTS |= {"max_draft_batch": 8, "max_target_batch": 8}
_SERVER = {"max_queued_requests": 128}


def main() -> None:
    seconds = 60 * _MINUTES.value
    with (
        local_server(_DEFAULTS | _ENGINE_OPTIONS() | _SERVER) as server,
        progress("Soaking", total=round(seconds), unit="s") as bar,
    ):
        soaking = Soak(server.port, server.process).run(
            seconds, _LOAD.value, _KILL_EVERY_S.value, lambda s: bar.update(int(s) - bar.n)
        )
        report = asyncio.run(soaking)
        report["tracebacks_logged"] = server.log().count("Traceback")
    if _JSON.value:
        common.print_json({"kind": "measured", **report})
    else:
        common.print_table({"measured": report})
    sys.exit(not report["ok"])


if __name__ == "__main__":
    common.run(main)
