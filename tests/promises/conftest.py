import json
import shutil
from pathlib import Path

import pytest

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    """A copy of the files that a release wrote."""
    return shutil.copytree(request.param, tmp_path / "release")


@pytest.fixture
def promised(release):
    return json.loads((release / "surface.json").read_text())
