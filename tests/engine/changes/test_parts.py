"""What changes are made of, with no engine."""

import json
import types

import numpy as np
import safetensors.numpy

from nebulajax.engine.changes.arrays import write_arrays
from nebulajax.engine.changes.places import AdapterPlaces
from nebulajax.models.loading.folder import Folder


def test_a_generator_may_fill_one_buffer_again_and_again(tmp_path):
    def pairs(buffer):
        for number in range(3):
            buffer[:] = number
            yield f"t{number}", buffer

    (path,) = write_arrays(pairs(np.zeros(2, np.float32)), tmp_path)
    found = {name: array.tolist() for name, array in safetensors.numpy.load_file(path).items()}
    assert found == {"t0": [0, 0], "t1": [1, 1], "t2": [2, 2]}


def test_no_place_stays_closed_for_a_request_that_has_gone():
    def sample_for(name):
        adapter = types.SimpleNamespace(fingerprint=name)
        return types.SimpleNamespace(adapter=types.SimpleNamespace(adapter=adapter))

    places = AdapterPlaces(1)
    running, other, later = sample_for("a"), sample_for("b"), sample_for("a")
    places.held[1] = running.adapter
    places.add(other)
    assert not places.make_room(in_use={1})
    places.add(later)
    places.drop_unwanted(lambda sample: True)
    assert not places.take_placed()

    places.drop_unwanted(lambda sample: sample is not other)
    places.make_room(in_use={1})
    assert places.take_placed() == [(later, 1)]


def test_only_an_update_gets_an_ids_newest_revision(tmp_path, monkeypatch):
    commits = iter(range(9))

    def download(repo, name, revision):
        (folder := tmp_path / str(commit := next(commits))).mkdir()
        (folder / name).write_text(json.dumps({"commit": commit}))
        return str(folder / name)

    def commit(**options):
        return Folder("some/policy", **options).read_json("config.json")["commit"]

    monkeypatch.setattr("nebulajax.models.loading.folder.download", download)
    assert [commit(), commit(), commit(is_newest=True), commit()] == [0, 0, 1, 0]
