"""What the provider modules share."""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from toolsched.core.calls import Media, Request, Result
from toolsched.formats.drafts import Draft, Transcript
from toolsched.formats.endings import UNFINISHED, MessageEnd, ending, spelled
from toolsched.formats.limits import ProviderLimits

Json = dict[str, Any]
Answers = Sequence[tuple[Request, Result]]

_ARGUMENT_KEYS = ("arguments", "input", "args", "parameters")


class StreamReader(Protocol):
    """Writes down stream events. `ended` says that the message has had its proper end."""

    ended: bool
    transcript: Transcript

    def feed(self, event: Any) -> list[Draft]:
        """The calls that seem complete with this event, in message order."""

    def close(self) -> Transcript:
        """The message, once no more events will come."""


class Format(Protocol):
    """What a format's module provides: tool definitions, a reading of calls, and their answers."""

    @property
    def reader(self) -> Callable[[], StreamReader]: ...

    @property
    def LIMITS(self) -> ProviderLimits: ...

    def definition(self, name: str, description: str, schema: Json) -> Json: ...
    def owns(self, message: Any) -> bool: ...
    def owns_event(self, event: Any) -> bool: ...
    def transcribe(self, message: Any) -> Transcript: ...
    def answer(self, answers: Answers) -> list[Json]: ...


def field(source: Any, *names: str) -> Any:
    """The first of these members that is set, on a plain dict or an SDK's object alike."""
    for name in names:
        value = source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
        if value is not None:
            return value
    return None


def has(source: Any, *names: str) -> bool:
    """Whether one of these members exists, even if it is null."""
    if isinstance(source, Mapping):
        return any(name in source for name in names)
    return any(hasattr(source, name) for name in names)


def items(source: Any, *names: str) -> Sequence[Any]:
    value = field(source, *names) if names else source
    return value if isinstance(value, list | tuple) else ()


def arguments(*holders: Any) -> Any:
    """A call's arguments under any format's key. Missing them would run it on its defaults."""
    stated = [field(each, key) for each in holders for key in _ARGUMENT_KEYS]
    return next(filter(None, stated), next((each for each in stated if each is not None), None))


def is_for_code(call: Any) -> bool:
    """Whether a program that the provider runs has made this call, and not the model itself."""
    return field(field(call, "caller"), "type") not in (None, "direct")


def block_draft(block: Any, id_key: str) -> Draft:
    """The draft of a call that is a block. Its `{}` says nothing: streamed blocks start so."""
    draft = Draft(text(field(block, id_key)), text(field(block, "name")))
    if (stated := arguments(block)) != {}:
        draft.wholes.append(stated)
    draft.is_for_code = is_for_code(block)
    return draft


def final_ending(holder: Any, *names: str, is_from_provider: bool = False) -> MessageEnd:
    """How a message that is given as whole has ended, by the stop reason under these names.

    An SDK's snapshot of an unfinished stream has a place for the reason, and nothing in it yet.
    A dump without nulls loses the place, so other signs of the provider count too. A message
    that was written by hand has neither, and is taken as finished.
    """
    reason = field(holder, *names)
    is_due = is_from_provider or has(holder, *names)
    return UNFINISHED if is_due and not spelled(reason) else ending(reason)


def first(source: Any, name: str) -> Any:
    """The first of a response's alternatives. In a stream, a chunk may be about another."""
    return next((each for each in items(source, name) if not field(each, "index")), None)


def text(value: Any) -> str:
    return "" if value is None else str(value)


def output(result: Result) -> str:
    """A result's text, with a placeholder for a blank one, which some providers refuse."""
    return result.output if result.output.strip() else "(no output)"


def caption(result: Result) -> str:
    """The words before a result's images, where those are sent apart from it."""
    return f"The images of the {result.name} call {result.id}".strip() + ":"


def encoded(image: Media) -> str:
    return base64.b64encode(image.data).decode()
