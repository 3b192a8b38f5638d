"""What a provider sent, in one shape for all formats, before any of it is judged."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from toolsched.formats.endings import MessageEnd
from toolsched.tools.arguments import canonical, parse
from toolsched.values.references import BadArguments

CUT_OFF = "the message was cut off inside this call, so it did not run. Send the call again"
WITHDRAWN = "the provider withdrew this call, so it did not run. Send it again if it is needed"
MISFIT = (
    "the pieces of this call do not fit together in exactly one way, so it did not run. "
    "Send the call again"
)
# Gateways such as LiteLLM list the tools that Anthropic has run among the calls, under these ids.
_HOSTED_IDS = ("srvtoolu_", "mcptoolu_")


@dataclass(eq=False)
class Draft:
    """All that was said of one call. Its arguments may be stated whole, in pieces, or both."""

    id: str = ""
    name: str = ""
    index: Any = None  # its place in a stream
    signature: Any = None  # tells a call without an id from others
    is_freeform: bool = False
    routes: tuple[str, ...] = ()  # the names that its tool may have, where that is not just `name`
    echo: dict[str, Any] = field(default_factory=dict)
    wholes: list[Any] = field(default_factory=list)
    pieces: dict[int, str] = field(default_factory=dict)  # by their turn among the stream's pieces
    is_open: bool = False  # nothing but its own JSON can show that it has ended
    awaits_arguments: bool = False  # its blank may be only the start of them
    is_hosted: bool = False  # the provider says that it runs this call itself
    fault: str | None = None
    skip: str | None = None  # this and the next two become those of its `Request`
    sequence: str | None = None
    is_for_code: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces.values())

    @property
    def is_blank(self) -> bool:
        """Nothing was said of its arguments, not even `{}`."""
        return all(map(self._is_nothing, [*self.wholes, *self.pieces.values()]))

    def arguments(self) -> dict[str, Any] | str:
        """The one reading of its statements. Raises `BadArguments` if there is none."""
        stated = [each for each in (*self.wholes, self.text) if not self._is_nothing(each)]
        readings = [self._decode(each) for each in stated or [""]]
        if len(readings) > 1 and len(set(map(canonical, readings))) > 1:
            raise BadArguments(MISFIT)
        return readings[0]

    def says_something(self, statement: Any) -> bool:
        """Whether this is a readable statement of some arguments."""
        try:
            return not self._is_nothing(statement) and bool(self._decode(statement))
        except BadArguments:
            return False

    def is_json(self) -> bool:
        """Whether its pieces make one JSON object, or its text, to which no piece could add."""
        try:
            value = json.loads(self.text, strict=False)
        except (ValueError, RecursionError):
            return False
        return isinstance(value, dict | str) and not self.is_freeform

    def drop_repeats(self) -> None:
        """Keep only the last piece, if each piece repeats all that came before it."""
        pieces = list(self.pieces.values())
        if len(set(pieces)) < 2 or not all(b.startswith(a) for a, b in pairwise(pieces)):
            return
        if self.is_freeform:  # free text reads as well one way as the other
            self.fault = self.fault or MISFIT
        elif not self.is_json():
            self.pieces = {max(self.pieces): pieces[-1]}

    def _decode(self, statement: Any) -> dict[str, Any] | str:
        return str(statement) if self.is_freeform else parse(statement)

    def _is_nothing(self, statement: Any) -> bool:
        if isinstance(statement, str):
            return not (statement if self.is_freeform else statement.strip())
        return statement is None


@dataclass
class Transcript:
    """A message. `others` hold pieces that are no call of ours: strays, and the provider's own."""

    drafts: list[Draft] = field(default_factory=list)
    ending: MessageEnd = field(default_factory=MessageEnd)
    unanswered: list[Any] = field(default_factory=list)
    others: list[Draft] = field(default_factory=list)
    answered: set[str] = field(default_factory=set)  # the ids of the results that it holds
    is_interleaved: bool = False
    _turns: int = 0
    _taken: int = 0

    def add(self, draft: Draft | None, piece: Any) -> None:
        """Note a piece of arguments. Without a draft it is a stray."""
        if piece in (None, ""):
            return
        if draft is None:
            self.others.append(draft := Draft())
        self.is_interleaved |= not draft.name or self.drafts[-1:] != [draft]
        self._turns += 1
        draft.pieces[self._turns] = piece if isinstance(piece, str) else json.dumps(piece)

    def end_with(self, ending: MessageEnd) -> None:
        self.ending = max(self.ending, ending)

    def is_ours(self, draft: Draft) -> bool:
        """Whether a call is left to the client, and not one that the provider has run."""
        return not (draft.id and (draft.id in self.answered or draft.id.startswith(_HOSTED_IDS)))

    def take(self, is_complete: Callable[[Draft], bool]) -> list[Draft]:
        """The next drafts, up to the first that is not complete."""
        start = self._taken
        while self._taken < len(self.drafts) and is_complete(self.drafts[self._taken]):
            self._taken += 1
        return self.drafts[start : self._taken]

    def sort(self) -> None:
        """Put the drafts in the order of their indexes, if those tell them apart."""
        if len({d.index for d in self.drafts if isinstance(d.index, int)}) == len(self.drafts):
            self.drafts.sort(key=lambda draft: draft.index)


def qualified(family: str, name: str) -> tuple[str, ...]:
    """The names under which a member of a toolset or a namespace may be known here."""
    return f"{family}__{name}", f"{family}.{name}"
