"""Regenerates the tables and plots of the reproduction page, by simulation.

nebulajax reproduce --page=docs/reproduction.md
"""

import concurrent.futures
import re
from pathlib import Path
from typing import Any

from absl import flags
from matplotlib.figure import Figure

from launch import common
from nebulajax import ConfigError
from nebulajax.planning.profiles import read_profile
from nebulajax.sim.run import simulate
from nebulajax.sim.scenario import Scenario
from nebulajax.text.progress import progress
from nebulajax.tools.reproduce import EXPERIMENTS, Figures, Options

_PAGE = flags.DEFINE_string("page", "docs/reproduction.md", "the page; plots are written beside it")
_ONLY = flags.DEFINE_multi_enum("only", list(EXPERIMENTS), list(EXPERIMENTS), "the parts to redo")
_JSON = flags.DEFINE_bool("json", False, "print the tables as one JSON object")


def _simulate(options: Options) -> Figures:
    return simulate(Scenario(profile=read_profile("paper"), **options)).figures


def _draw(panels: list[tuple[Any, ...]], path: Path) -> None:
    figure = Figure(figsize=(3.8 * len(panels), 3.2), layout="constrained")
    for axes, (title, label, xs, lines) in zip(
        figure.subplots(1, len(panels)), panels, strict=True
    ):
        for name, ys in lines.items():
            axes.plot(xs, ys, marker="o", label=name, alpha=0.8)
        axes.set(title=title, xlabel=label, xticks=xs)
        axes.set_ylim(bottom=0)
        axes.legend(fontsize=7)
    figure.savefig(path)


def _regenerate(name: str, page: Path, pool: concurrent.futures.Executor) -> str:
    """Replaces what lies between the page's two markers for `name`, and returns the table."""
    between = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    if not page.is_file() or not between.search(page.read_text(encoding="utf-8")):
        raise ConfigError(f"{page} has no place for {name}; pass the checkout's reproduction.md.")
    panels: list[tuple[Any, ...]] = []
    table = EXPERIMENTS[name](
        lambda scenarios: list(pool.map(_simulate, scenarios)), lambda *panel: panels.append(panel)
    )
    section = f"\n{table}\n\n"
    if panels:
        _draw(panels, page.with_name(f"{name}.png"))
        section += f"![Plots of {name.replace('_', ' ')}]({name}.png)\n\n"
    text = between.sub(lambda _: section, page.read_text(encoding="utf-8"), count=1)
    page.write_text(text, encoding="utf-8")
    return table


def main() -> None:
    with concurrent.futures.ProcessPoolExecutor() as pool:
        names = progress("Simulating", _ONLY.value)
        tables = {name: _regenerate(name, Path(_PAGE.value), pool) for name in names}
    if _JSON.value:
        common.print_json({"kind": "simulated", "tables": tables})
    else:
        print("\n\n".join(f"{name}, simulated\n{table}" for name, table in tables.items()))


if __name__ == "__main__":
    common.run(main)
