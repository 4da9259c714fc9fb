"""The page at `/`: a chat, and a live view of the workers. Its files are served as they are."""

import importlib.resources

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nebulajax.server.service import Service

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    # The browser then loads nothing from elsewhere, and turns no string into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes(service: Service) -> list[Route]:
    files = {
        file.name: (file.read_bytes(), media_type)
        for file in importlib.resources.files(__name__).iterdir()
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    }

    async def send_file(request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in files:
            raise HTTPException(404, f"The page has no file {name!r:.80}.")
        content, media_type = files[name]
        return Response(content, headers=_HEADERS, media_type=media_type)

    return [Route("/", send_file), Route("/page/{name}", send_file)]
