"""Lets only the local server's own user in.

A program sends the token in a header, as Prefect's clients do. A browser gets it from a link that
ends in `?token=`, and keeps it in local storage, where Prefect's UI looks for its password.

The token is never a cookie, because a browser sends the cookies of 127.0.0.1 to every port, and so
to other users' programs. But a browser adds no header when it loads a page. So the UI's own files
open with a cookie that is good for nothing else, and a spill with a key that opens only that one.
"""

import base64
import hmac
import time

from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from toolsched.localserver.credentials import auth_string
from toolsched.spill.links import key_for

SPILLS = "/spills"

_LOOPBACK = ("127.0.0.1", "localhost")
_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"}
_NO_CREDENTIALS = (
    "This server answers only the user who started it. "
    "Set PREFECT_API_AUTH_STRING as `toolsched up` prints it."
)
_SIGN_IN = """<!doctype html><title>Signing in</title><script>
const url = new URL(location);
localStorage.setItem("prefect-password", btoa("toolsched:" + url.searchParams.get("token")));
url.searchParams.delete("token");
location.replace(url);
</script>"""
_SIGNED_OUT = """<!doctype html><title>Not signed in</title><script>
const url = new URL(location);
const token = atob(localStorage.getItem("prefect-password") ?? "").split(":")[1];
if (token && token !== url.searchParams.get("token")) {
  document.documentElement.hidden = true;
  url.searchParams.set("token", token);
  location.replace(url);
}
</script><p>This server answers only the user who started it. To sign in, open a link that
<code>toolsched up</code>, <code>toolsched run</code> or <code>toolsched show</code> prints."""


class Guard:
    """Refuses other users and other web origins, and notes when its own user last asked."""

    def __init__(self, app: ASGIApp, token: str, port: int) -> None:
        self._app = app
        self._token = token
        self._authorization = f"Basic {base64.b64encode(auth_string(token).encode()).decode()}"
        self._cookie = f"toolsched-{port}"
        self.last_request = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app if scope["type"] == "lifespan" else self._route(HTTPConnection(scope))
        await app(scope, receive, send)

    def _route(self, request: HTTPConnection) -> ASGIApp:
        path: str = request.scope["path"]
        if _is_from_another_origin(request):
            return PlainTextResponse("This server takes no other origin's requests.", 403)
        if request.scope["type"] == "websocket" and path.startswith("/api/"):
            return self._app  # Prefect checks its first message, which is where the token comes
        if self._may_open(request, path):
            self.last_request = time.monotonic()
            return self._app
        if path.startswith("/api"):
            return PlainTextResponse(_NO_CREDENTIALS, 401)
        if _matches(request.query_params.get("token"), self._token):
            return self._sign_in(path)
        return HTMLResponse(_SIGNED_OUT, 401, _HEADERS)

    def _may_open(self, request: HTTPConnection, path: str) -> bool:
        if _matches(request.headers.get("authorization"), self._authorization):
            return True
        if "token" in request.query_params:  # signing in takes it out of the address bar
            return False
        if path.startswith(SPILLS):
            return _matches(request.query_params.get("key"), self._spill_key(path))
        is_for_ui = not path.startswith("/api") or path == "/api/health"
        return is_for_ui and _matches(request.cookies.get(self._cookie), self._ui_key)

    def _sign_in(self, path: str) -> Response:
        if path.startswith(SPILLS):
            return RedirectResponse(f"?key={self._spill_key(path)}", 302, _HEADERS)
        page = HTMLResponse(_SIGN_IN, headers=_HEADERS)
        page.set_cookie(self._cookie, self._ui_key, httponly=True)
        return page

    @property
    def _ui_key(self) -> str:
        return key_for(self._token, "ui")

    def _spill_key(self, path: str) -> str:
        return key_for(self._token, path.removeprefix(f"{SPILLS}/"))


def _is_from_another_origin(request: HTTPConnection) -> bool:
    """Any page in the user's browser can post to a loopback port, or show it in a frame."""
    host = request.headers.get("host", "")
    return (
        host.partition(":")[0] not in _LOOPBACK
        or request.headers.get("origin", f"http://{host}") != f"http://{host}"
        or request.headers.get("sec-fetch-dest") in ("iframe", "frame", "object", "embed")
    )


def _matches(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), secret.encode())
