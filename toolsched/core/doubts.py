"""The writes of a message that were refused or may not have happened, and what must follow them.

A model writes "refund, then send the email" on the assumption that the refund happens.
"""

from toolsched.core.claims import Access, Lock


class Doubts:
    """A doubt holds for the calls from its `position` on.

    Positions matter only where calls may come out of order, as they do from an agent framework.
    """

    def __init__(self) -> None:
        self._by_position: dict[int, dict[Lock, str]] = {}

    @property
    def first(self) -> str | None:
        return next((why for each in self._by_position.values() for why in each.values()), None)

    def add(self, access: Access, cause: str, position: int = 0) -> None:
        by_lock = self._by_position.setdefault(position, {})
        for lock in access.locks:
            by_lock.setdefault(lock, cause)

    def ahead_of(self, access: Access, position: int = 0) -> str | None:
        """The cause of a doubt that a later write conflicts with. It is then in doubt itself."""
        for at, by_lock in self._by_position.copy().items():  # another thread may add one
            if at <= position and (why := next(filter(None, map(by_lock.get, access.clashes)), "")):
                self.add(access, why, position)
                return why
        return None

    def withdraw(self, position: int) -> None:
        self._by_position.pop(position, None)

    def clear(self) -> None:
        self._by_position.clear()
