"""The rules that keep the code readable."""

import ast
import collections
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = {
    str(path.relative_to(ROOT / "nebulajax")): path.read_text(encoding="utf-8")
    for path in (ROOT / "nebulajax").rglob("*.py")
}


def test_imports_point_one_way_and_form_no_cycle():
    """The contracts are in pyproject.toml."""
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_worker_loads_no_transformers_and_nothing_of_the_front_end():
    script = "import sys, nebulajax.worker.process, nebulajax.worker.runner; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "jax" in loaded
    assert not {"transformers", "nebulajax.engine", "nebulajax.sched"} & set(loaded)


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(list)
    for path, source in SOURCES.items():
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_one_file_changes_a_requests_phase():
    changing = [path for path, source in SOURCES.items() if re.search(r"request\.enter\(", source)]
    assert changing == ["sched/requests/lifecycle.py"]
    stores = [
        (path, node.attr)
        for path, source in SOURCES.items()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr in ("phase", "is_masked")
    ]
    assert stores == [("sched/state.py", "phase"), ("sched/state.py", "is_masked")]


def test_each_folder_of_tests_mirrors_one_of_the_source():
    folders = {path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/**/test_*.py")}
    assert {str(each) for each in folders if not (ROOT / "nebulajax" / each).is_dir()} == {
        "launch",
        "promises",
    }


def test_the_files_that_the_docs_name_are_there():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    named = {
        name
        for page in pages
        for name in re.findall(r"`([\w/]+\.py)`", page.read_text(encoding="utf-8"))
    }
    assert len(named) > 12
    assert {name for name in named if name not in SOURCES and not (ROOT / name).exists()} == set()
