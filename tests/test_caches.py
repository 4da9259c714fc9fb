import os

import pytest

from nebulajax import caches


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "nebulajax" / "facts"


def ask(facts, answer):
    return caches.remembered(facts, list[int], lambda: [answer])


@pytest.mark.parametrize(
    "harm",
    [
        lambda path, other: path.write_bytes(path.read_bytes()[:-1] + b"\x07"),
        lambda path, other: path.write_bytes(b""),
        lambda path, other: path.write_bytes(other.read_bytes()),
        lambda path, other: path.unlink(),
    ],
)
def test_an_answer_is_kept_until_its_file_is_harmed(folder, harm):
    assert ask("a", 1) == ask("a", 2) == [1]
    (path,) = folder.iterdir()
    assert ask("b", 3) == [3]
    harm(path, *set(folder.iterdir()) - {path})
    assert ask("a", 4) == ask("a", 5) == [4]
    assert path.stat().st_mode & 0o077 == folder.stat().st_mode & 0o077 == 0


def test_a_folder_that_cannot_be_written_only_costs_time(folder):
    folder.parent.write_text("in the way")
    assert [ask("a", 1), ask("a", 2)] == [[1], [2]]


def test_a_full_folder_loses_what_was_used_least_recently_and_nothing_foreign(tmp_path):
    for age, name in enumerate(["new.x", "old.x", "used.x", "lost.partial.x", "foreign.y"]):
        caches.write_checked(tmp_path / name, bytes(84))
        os.utime(tmp_path / name, (1000 - age, 1000 - age))
    caches.read_checked(tmp_path / "used.x")
    assert caches.trim(tmp_path, ".x", 1000) == 300
    assert caches.trim(tmp_path, ".x", 299) == 200
    assert {path.name for path in tmp_path.iterdir()} == {"new.x", "used.x", "foreign.y"}
