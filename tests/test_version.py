import shutil
from pathlib import Path

import nebulajax
from nebulajax.version import digest_package, source_digest


def test_the_digest_changes_with_every_file_of_the_package_and_its_name(tmp_path):
    built = shutil.ignore_patterns("__pycache__", "*.so")
    package = shutil.copytree(Path(nebulajax.__file__).parent, tmp_path / "copy", ignore=built)
    original, files = digest_package(package), [p for p in package.rglob("*") if p.is_file()]
    assert original == source_digest() and len(files) > 150
    for path in files:
        with path.open("ab") as file:
            file.write(b" ")
        assert original != (original := digest_package(package)), path
    (package / "errors.py").rename(package / "errors2.py")
    assert digest_package(package) != original
