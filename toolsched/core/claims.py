"""What a call reads and writes, and when two calls conflict.

A resource key is a path in one tree, and covers everything below it. The root is everything, so
a parallel call without claims reads the root and an exclusive one writes it.

Conflicts are found as databases find them, with intention locks. A call locks each key it
touches, and marks each key above it. Two calls conflict exactly when they lock or mark one key in
modes that clash, so no two calls ever need to be compared.

The resources that MCP servers are confined to have a second root, `NAMED`. A call to such a server
marks that in place of the first, so a call to another server may lock all of the first tree and
not meet it. A local tool without claims could touch anything, and locks both roots.
"""

from collections.abc import Iterable
from enum import IntEnum, auto
from functools import cached_property
from typing import NamedTuple, Self

Key = tuple[str, ...]
ROOT: Key = ()
NAMED: Key = ("a named resource",)

# A key costs the square of its depth in marks. A deeper one stands for its ancestor at this depth,
# which covers it: a false conflict only costs time.
_DEEPEST = 128


class PathPart(str):
    """A part of a path in a key. It compares without case, and remembers how it was written.

    Many file systems ignore case, and a false conflict only costs time.
    """

    written: str

    def __new__(cls, written: str) -> Self:
        part = super().__new__(cls, written.casefold())
        part.written = written
        return part


class Mode(IntEnum):
    READ = auto()
    WRITE = auto()
    READ_BELOW = auto()
    WRITE_BELOW = auto()


Lock = tuple[Key, Mode]

_CLASHES = {
    Mode.WRITE: (Mode.READ, Mode.READ_BELOW, Mode.WRITE_BELOW, Mode.WRITE),
    Mode.READ: (Mode.WRITE_BELOW, Mode.WRITE),
    Mode.WRITE_BELOW: (Mode.READ, Mode.WRITE),
    Mode.READ_BELOW: (Mode.WRITE,),
}


class Access:
    """The resources of one call, and the root under which it marks them."""

    def __init__(
        self, reads: Iterable[Key] = (), writes: Iterable[Key] = (), root: Key = ROOT
    ) -> None:
        self.root = root
        self.reads = tuple(key[:_DEEPEST] for key in reads)
        self.writes = tuple(key[:_DEEPEST] for key in writes)

    @cached_property
    def locks(self) -> tuple[Lock, ...]:
        """What the call holds. Even one that touches nothing is held back by a barrier."""
        locks = [(self.root, Mode.READ_BELOW)]
        for keys, mode, above in (
            (self.reads, Mode.READ, Mode.READ_BELOW),
            (self.writes, Mode.WRITE, Mode.WRITE_BELOW),
        ):
            for key in keys:
                locks += [(key[:depth] or self.root, above) for depth in range(len(key))]
                locks.append((key, mode))
        return tuple(dict.fromkeys(locks))

    @cached_property
    def clashes(self) -> tuple[Lock, ...]:
        """What no earlier call may still hold when this one starts."""
        pairs = ((key, other) for key, mode in self.locks for other in _CLASHES[mode])
        return tuple(dict.fromkeys(pairs))

    @property
    def is_barrier(self) -> bool:
        """Whether the call may change any file, and so what a later call's paths lead to."""
        return ROOT in self.writes

    def conflicts_with(self, other: "Access") -> bool:
        return not set(self.locks).isdisjoint(other.clashes)


class Reach(NamedTuple):
    """What a tool's calls touch when they have no claims: as a read, and as a write."""

    read: Access
    write: Access

    @classmethod
    def of(cls, *keys: Key, root: Key = ROOT) -> "Reach":
        return cls(Access(reads=keys, root=root), Access(writes=keys, root=root))

    @classmethod
    def only(cls, resource: str) -> "Reach":
        """The key is that of a claim on the same name, so the two conflict."""
        return cls.of((resource,), root=NAMED)

    @property
    def is_confined(self) -> bool:
        return self.write.root == NAMED


EVERYTHING = Reach.of(NAMED, ROOT)
ALL_BUT_NAMED = Reach.of(ROOT)
WRITES_ALL = EVERYTHING.write


def show(key: Key) -> str:
    """A key as people write it. The key of a path starts with its anchor, such as `/`."""
    key = tuple(part.written if isinstance(part, PathPart) else part for part in key)
    if key and key[0].endswith(("/", "\\")):
        return key[0] + "/".join(key[1:])
    return "/".join(key)
