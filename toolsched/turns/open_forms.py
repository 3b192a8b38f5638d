"""Follows the approval forms of this process's turns, which stay open when no call waits.

Only a process can read a form's answer and name its state after it. Without this, a yes and a no
would look alike until the turn was sent again. It costs one request a look for each server.
"""

import asyncio
import contextvars
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

from toolsched.core.errors import ServerError
from toolsched.threads import PerProcess, run_in_background, run_in_thread, supervised

_LOOK_SECONDS = 15
_MOST = 500


class _FormServer(Protocol):
    def closed_among(self, ids: list[str]) -> set[str]: ...


class _Followed(NamedTuple):
    server: _FormServer
    on_closed: Callable[[], object]


class OpenForms:
    """It has a task on the background loop while it follows any form."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_id: dict[str, _Followed] = {}
        self._is_looking = False

    def follow(self, id_: str, server: _FormServer, on_closed: Callable[[], object]) -> None:
        """Call `on_closed`, on a thread, once the form is closed."""
        with self._lock:
            self._by_id[id_] = _Followed(server, on_closed)
            if len(self._by_id) > _MOST:
                del self._by_id[next(iter(self._by_id))]
            if not self._is_looking:
                self._is_looking = True
                looks = supervised("Following approval forms", self._keep_looking)
                run_in_background(looks, contextvars.Context())

    def forget(self, id_: str) -> None:
        with self._lock:
            self._by_id.pop(id_, None)

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            with self._lock:
                followed = self._by_id.copy()
                if not followed:
                    self._is_looking = False
                    return
            await run_in_thread(self._look, followed)

    def _look(self, followed: dict[str, _Followed]) -> None:
        by_server = defaultdict[_FormServer, list[str]](list)
        for id_, each in followed.items():
            by_server[each.server].append(id_)
        for server, ids in by_server.items():
            with suppress(ServerError):
                for id_ in server.closed_among(ids):
                    self.forget(id_)
                    followed[id_].on_closed()


open_forms = PerProcess(OpenForms)
