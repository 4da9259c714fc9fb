"""Times servers to their first token after an image, and a stream that runs meanwhile.

nebulajax bench-images --image=photo.jpg --url=http://127.0.0.1:8000 --url=http://127.0.0.1:8080
"""

import statistics
from pathlib import Path

from absl import flags

from launch import common
from nebulajax import ConfigError
from nebulajax.images.files import decode_image
from nebulajax.images.sources import read_file
from nebulajax.tools.bench.images import SeeingServer, unseen

_URLS = flags.DEFINE_multi_string("url", [], "a running server; repeat it for more")
_IMAGE = flags.DEFINE_string("image", None, "a file, which is changed a little for each request")
_REPEATS = flags.DEFINE_integer("repeats", 5, "requests to each, in turns", 1)
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def main() -> None:
    if not _URLS.value or not _IMAGE.value:
        raise ConfigError("Give an --image, and one --url or more.")
    image = decode_image(read_file(Path(_IMAGE.value)))
    servers = {url: SeeingServer(url) for url in _URLS.value}
    image_urls = [unseen(image) for _ in range(1 + _REPEATS.value)]
    first, *turns = [[s.first_token_s(url) for s in servers.values()] for url in image_urls]
    report = {}
    for place, (url, server) in enumerate(servers.items()):
        report[url] = {
            "prompt_tokens": server.prompt_tokens,
            "first_image_s": first[place],
            "new_image_s": statistics.median(turn[place] for turn in turns),
            "new_image_over_first": statistics.median(turn[place] / turn[0] for turn in turns),
            "same_image_s": server.first_token_s(image_urls[-1], "What colours does it have?"),
            "beside_a_stream": server.stream_beside(unseen(image)),
        }
    if _JSON.value:
        common.print_json(report)
    else:
        common.print_table(report)


if __name__ == "__main__":
    common.run(main)
