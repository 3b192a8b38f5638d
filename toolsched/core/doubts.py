"""The writes of a batch that were refused or may not have happened, and what must follow them.

A model writes "refund, then send the email" on the assumption that the refund happens.
"""

from toolsched.core.claims import Access, Lock


class Doubts:
    def __init__(self) -> None:
        self._by_lock: dict[Lock, str] = {}

    @property
    def first(self) -> str | None:
        return next(iter(self._by_lock.values()), None)

    def add(self, access: Access, cause: str) -> None:
        for lock in access.locks:
            self._by_lock.setdefault(lock, cause)

    def ahead_of(self, access: Access) -> str | None:
        """The cause of a doubt that a later write conflicts with. It is then in doubt itself."""
        if not self._by_lock:
            return None
        if cause := next(filter(None, map(self._by_lock.get, access.clashes)), None):
            self.add(access, cause)
        return cause
