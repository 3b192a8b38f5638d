"""The read-only viewer. It serves spills and nothing else, as text, an image or a download."""

from collections.abc import Callable, Iterable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route

from toolsched.core.errors import StoreError
from toolsched.spill import locators
from toolsched.spill.links import HEAD_BYTES, content_type
from toolsched.spill.store import NotStored, Store

_SIGNED_SECONDS = 300
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; sandbox",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def viewer(stores: Callable[[], Iterable[Store]]) -> Starlette:
    """An app that answers `/<name of a spill>` from the first store that has it."""

    def show(request: Request) -> Response:
        name = request.path_params["name"]
        missing = PlainTextResponse("No such spill. It may have been pruned.", 404, _HEADERS)
        for store in stores() if locators.NAME.fullmatch(name) else ():
            try:
                return _serve(store, name)
            except NotStored:
                continue
            except StoreError:
                missing = PlainTextResponse("The store is not answering.", 502, _HEADERS)
        return missing

    return Starlette(routes=[Route("/{name:path}", show)])


def _serve(store: Store, name: str) -> Response:
    size = store.size(name)
    kind = content_type(name, store.read(name, 0, min(size, HEAD_BYTES)))
    if store.is_s3:
        return RedirectResponse(store.sign(name, _SIGNED_SECONDS, kind), 302, _HEADERS)
    headers = _HEADERS | {"Content-Length": str(size)}
    return StreamingResponse(store.read_chunks(name), headers=headers, media_type=kind)
