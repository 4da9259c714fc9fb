import os

from nebulajax.models.loading import fingerprints


def test_a_remembered_digest_does_not_outlive_a_write_that_hides_its_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fingerprints, "_SMALL_FILE_BYTES", 0)
    path, copy = tmp_path / "weights", tmp_path / "copy"
    for file in (path, copy):
        file.write_bytes(b"old weights")
    before, status = fingerprints.digest_file(str(path)), path.stat()
    assert [before.encode() in note.read_bytes() for note in tmp_path.glob("*/facts/*")] == [True]
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # The clock of files ticks coarsely.
        path.write_bytes(b"new weights")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprints.digest_file(str(path)) != before == fingerprints.digest_file(str(copy))
