"""Where an image may come from."""

import base64
import http.server
import threading
import time

import pytest

from nebulajax import ConfigError, RequestError
from nebulajax.images import sources
from nebulajax.images.files import MAX_IMAGE_BYTES
from nebulajax.images.sources import ImageSources

CONTENT = bytes(range(256))


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        kind, _, place = self.path[1:].partition("?")
        self.send_response({"moved": 302, "loop": 302, "gone": 404}.get(kind, 200))
        self.send_header("Location", place or self.path)
        self.end_headers()
        try:
            self.wfile.write(CONTENT)
            while kind in ("endless", "dripping"):
                self.wfile.write(bytes(1 << 20 if kind == "endless" else 1))
                time.sleep(0 if kind == "endless" else 0.02)
        except OSError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def hosts():
    """Two, each with the paths that it was asked for."""
    servers = [http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) for _ in range(2)]
    for server in servers:
        server.asked = []
        server.name = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def read(url, *domains, folder=None):
    (content,) = ImageSources(domains, folder).read_all([url])
    return content


def test_data_urls():
    text = base64.b64encode(CONTENT).decode()
    wrapped = base64.encodebytes(CONTENT).decode()
    for url in (f"data:image/png;base64,{text}", f" DATA:;base64,{wrapped}"):
        assert read(url) == CONTENT
    for url, cause in {"data:image/png;base64,a!b": "base64", text: "must begin with"}.items():
        with pytest.raises(RequestError, match=cause):
            read(url)


def test_only_an_allowed_host_is_asked_even_after_a_redirect(hosts):
    allowed, other = hosts
    assert read(f"http://{allowed.name}/moved?/image", allowed.name) == CONTENT
    moved = f"http://{allowed.name}/moved?http://{other.name}/image"
    for url, domains in [
        (f"http://{other.name}/image", []),
        (f"http://{allowed.name}@{other.name}/image", [allowed.name]),
        (moved, [allowed.name]),
    ]:
        with pytest.raises(RequestError, match="not among allowed_media_domains"):
            read(url, *domains)
    assert not other.asked
    assert read(moved, "127.0.0.1") == CONTENT


@pytest.mark.parametrize(
    ("path", "cause"),
    [("gone", "404"), ("loop", "more than 5 times"), ("endless", "MiB"), ("dripping", "fetch")],
)
def test_a_fetch_that_goes_wrong_ends(hosts, monkeypatch, path, cause):
    if path == "dripping":
        monkeypatch.setattr(sources, "FETCH_S", 0.2)
    with pytest.raises(RequestError, match=cause):
        read(f"http://{hosts[0].name}/{path}", hosts[0].name)


def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    folder = tmp_path / "open"
    folder.mkdir()
    for file in (folder / "a b é.png", tmp_path / "private", tmp_path / "opened"):
        file.write_bytes(CONTENT)
    (folder / "link").symlink_to(tmp_path / "private")
    inside = (folder / "a b é.png").as_uri()
    assert read(inside, folder=str(folder)) == CONTENT
    outside = ["/../private", "/%2e%2e/private", "/link", "ed", "/../missing"]
    for url, allowed in [(inside, None), *[(folder.as_uri() + e, str(folder)) for e in outside]]:
        with pytest.raises(RequestError, match="in no allowed_local_media_path"):
            read(url, folder=allowed)


def test_limits_and_bad_options(tmp_path):
    with pytest.raises(RequestError, match="32 MiB"):
        read(bytes(MAX_IMAGE_BYTES + 1))
    with pytest.raises(ConfigError, match="host names"):
        ImageSources(["*"])
    with pytest.raises(ConfigError, match="must be a folder"):
        ImageSources([], str(tmp_path / "missing"))
