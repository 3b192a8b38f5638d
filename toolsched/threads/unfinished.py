"""`Unfinished`: work in the background that its owner waits for as it ends."""

from collections.abc import Callable
from concurrent.futures import Future, wait


class Unfinished:
    """Its methods may be called from any thread."""

    def __init__(self) -> None:
        self._cancels: dict[Future[None], Callable[[], object]] = {}

    def add(self, ended: Future[None], cancel: Callable[[], object]) -> None:
        self._cancels[ended] = cancel
        ended.add_done_callback(self._cancels.pop)

    def cancel(self) -> None:
        for cancel in list(self._cancels.values()):
            cancel()

    def finish(self, *, cancel: bool) -> None:
        """Block until all has ended. Ctrl-C or the like cancels it, and a second one leaves it."""
        if cancel:
            self.cancel()
        try:
            wait(list(self._cancels))
        except BaseException:
            if not cancel:
                self.finish(cancel=True)
            raise
