"""The one check of a message, streamed or whole: which of its calls may run.

A format only writes down what was sent, as a `Transcript`. A call in it gets a fault if

1. the message's ending, or a mark on the call, withdraws it;
2. its arguments have no reading, or several;
3. it may have been cut, and its own JSON does not show otherwise; or
4. a piece that fits nowhere else may be its own. Losing one can leave valid JSON, and losing all
   leaves a call that would run on its defaults.

Of the calls that remain, one that repeats an earlier one shares that one's result. A call that
the provider has run itself is neither run nor answered.
"""

from bisect import bisect
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from toolsched.core.calls import Call, Reply, Request, Result, approvals_of
from toolsched.formats.common import Format
from toolsched.formats.drafts import CUT_OFF, MISFIT, WITHDRAWN, Draft, Transcript
from toolsched.formats.endings import EndKind, MessageEnd
from toolsched.formats.images import Album
from toolsched.tools.arguments import canonical
from toolsched.tools.schemas import CONDITIONS, UNIONS
from toolsched.tools.tool import AnyTool, hints_function
from toolsched.tools.toolbox import Toolbox
from toolsched.values.references import BadArguments


@dataclass(frozen=True)
class Message:
    """A message that has been checked. A request that may not run has a `fault`."""

    format: Format
    requests: list[Request]
    places: list[int]  # for each call as it was sent, the position of its request
    fault: str | None
    unanswered: list[Any]

    def reply(self, results: list[Result], stopped: bool) -> Reply:
        """The answer to the message, from one result for each of `requests`."""
        album = Album(self.format.LIMITS)
        asked = [(self.requests[place], results[place]) for place in self.places]
        answers = [(request, _fitted(request, result, album)) for request, result in asked]
        pending = approvals_of(results)
        return Reply(
            messages=self.format.answer(answers) if answers and not pending else [],
            results=[results[place] for place in self.places],
            stopped=stopped,
            fault=self.fault,
            unanswered=self.unanswered,
            pending=pending,
        )


def _fitted(request: Request, result: Result, album: Album) -> Result:
    """The result with the images that can be sent.

    The provider's code reads text alone, and a line about an image would break its parsing.
    """
    return result.model_copy(update={"images": []}) if request.is_for_code else album.fit(result)


class Requests:
    """Turns drafts into requests, each judged by itself, and keeps one of those that repeat."""

    def __init__(self, toolbox: Toolbox | None) -> None:
        self.distinct: list[Request] = []
        self._toolbox = toolbox
        self._places: dict[Hashable, int] = {}

    def of(self, draft: Draft) -> Request:
        known = (name for name in draft.routes if self.tool(name))
        call = Call(id=draft.id, name=next(known, (draft.routes or [draft.name])[-1]))
        fault = draft.fault
        arguments: dict[str, Any] | str = "" if draft.is_freeform else {}
        if not fault:
            try:
                arguments = draft.arguments()
            except BadArguments as error:
                fault = str(error)
        if not fault and draft.is_open and (draft.is_freeform or not arguments):
            fault = CUT_OFF
        if not isinstance(arguments, str):
            call.arguments = arguments
        return Request(
            call,
            fault,
            freeform=arguments if isinstance(arguments, str) else None,
            echo=draft.echo,
            skip=draft.skip,
            sequence=draft.sequence,
            is_for_code=draft.is_for_code,
        )

    def place(self, draft: Draft, request: Request) -> int:
        """The position of the request that answers this draft."""
        place = len(self.distinct)
        if mark := draft.id.strip() or draft.signature:
            place = self._places.setdefault((mark, identity(request)), place)
        if place == len(self.distinct):
            self.distinct.append(request)
        return place

    def tool(self, name: str) -> AnyTool | None:
        box = self._toolbox
        return (box.by_name.get(name) or box.by_alias.get(name)) if box else None


def identity(request: Request) -> Hashable:
    """Equal for requests that would do, and be answered, the same."""
    call, said = request.call, [request.freeform, request.echo, request.call.arguments]
    return call.id, call.name, request.fault, request.is_for_code, canonical(said)


def check(provider: Format, transcript: Transcript, toolbox: Toolbox | None) -> Message:
    """Apply the rules at the top of this file. It changes the transcript's drafts."""
    # A limit explains why the last call does not parse.
    cut = transcript.drafts[-1:] if transcript.ending.kind is EndKind.CUT else []
    for draft in (*transcript.drafts, *transcript.others):
        if draft not in cut:
            draft.drop_repeats()
    requests, loose, ending = Requests(toolbox), _LoosePieces(transcript, cut), transcript.ending
    places = []
    for draft in filter(transcript.is_ours, transcript.drafts):
        request = requests.of(draft)
        is_empty = not (request.call.arguments or request.freeform)
        if ending.kind > EndKind.CUT:
            draft.fault = f"{ending.detail}, so none of its calls ran"
        elif not request.fault and (
            loose.may_be_all_of(draft, requests.tool(request.call.name))
            if is_empty
            else loose.may_be_part_of(draft)
        ):
            draft.fault = MISFIT
        places.append(requests.place(draft, requests.of(draft) if draft.fault else request))
    fault = ending.fault or _flaw(transcript, requests.distinct).fault
    return Message(provider, requests.distinct, places, fault, transcript.unanswered)


def _flaw(transcript: Transcript, requests: list[Request]) -> MessageEnd:
    """What is wrong with a message that the provider says has ended normally."""
    has_strays = any(not other.name and not other.is_blank for other in transcript.others)
    if has_strays or any(request.fault == MISFIT for request in requests):
        return MessageEnd(EndKind.MALFORMED, "the pieces of its calls do not fit together")
    if transcript.ending.kind is EndKind.CALLS and not (transcript.drafts or transcript.unanswered):
        return MessageEnd(EndKind.MALFORMED, f"{transcript.ending.detail}, but holds no call")
    return MessageEnd()


class _LoosePieces:
    """The pieces that are not plainly part of the call under whose label they came.

    They are those of a nameless draft, those of an odd one, which do not make one JSON object,
    and white space at the rim of any. A stream that has none is taken at its word.
    """

    def __init__(self, transcript: Transcript, cut: list[Draft]) -> None:
        everyone = [d for d in (*transcript.drafts, *transcript.others) if d.fault != WITHDRAWN]
        spoken = [draft for draft in everyone if not draft.is_blank]
        self._odd = {
            draft
            for draft in spoken
            if draft.pieces and not (draft.is_freeform or draft in cut or draft.is_json())
        }
        nameless = {draft for draft in spoken if not draft.name}
        self._has_nameless = bool(nameless)
        self._has_named_odd = bool(self._odd - nameless)
        self._is_interleaved = transcript.is_interleaved
        self._indexes = Counter(draft.index for draft in transcript.drafts)
        self._is_tangled = transcript.is_interleaved or len(spoken) < len(everyone)
        self._labels = {label for draft in spoken for label in _labels(draft)}
        self._turns = sorted(
            turn
            for draft in everyone
            for turn in (draft.pieces if draft in self._odd or draft in nameless else _rim(draft))
        )

    def may_be_all_of(self, draft: Draft, tool: AnyTool | None) -> bool:
        """For a call without arguments: whether it may have had some."""
        if tool and not _takes_arguments(tool):
            return False
        if tool and tool.hints.read_only and not hints_function(tool):
            return self._has_nameless  # a read does no harm, so only a stray piece counts
        has_twin = not self._labels.isdisjoint(_labels(draft))
        if draft.is_blank and (has_twin or draft.awaits_arguments):
            return True
        return self._has_nameless or (bool(self._odd) and (draft.is_blank or self._is_interleaved))

    def may_be_part_of(self, draft: Draft) -> bool:
        """For a call with arguments: whether they may have lost a piece, or gained another's."""
        if draft in self._odd:  # it reads only as glued objects, such as `{}{"a": 1}`
            return self._is_tangled
        turns = _body(draft)
        if len(turns) > 1 and self._is_interleaved and self._has_named_odd:
            return True  # what the other lacks may be inside one of this call's strings
        if turns and self._has_nameless and self._indexes[draft.index] > 1:
            return True  # it may have taken another's index, and left its own pieces behind
        return bool(turns) and bisect(self._turns, turns[0]) < bisect(self._turns, turns[-1] - 1)


def _takes_arguments(tool: AnyTool) -> bool:
    """Whether a call of this tool could have had arguments.

    Empty `properties` count as none even if the object is open, as most MCP servers say it so.
    """
    schema = tool.parameters
    others = ("additionalProperties", "patternProperties", "required", "$ref", *UNIONS, *CONDITIONS)
    is_silent = schema.keys().isdisjoint(("properties", "additionalProperties"))
    return is_silent or any(map(schema.get, ("properties", *others)))


def _labels(draft: Draft) -> Iterator[Hashable]:
    """What two drafts share if they may be one call that was opened twice."""
    if draft.id:
        yield "id", draft.id, draft.name
    if draft.index is not None:
        yield "index", draft.index, draft.name


def _body(draft: Draft) -> list[int]:
    """The turns of a call's pieces that are not blank."""
    return [turn for turn, piece in draft.pieces.items() if piece.strip()]


def _rim(draft: Draft) -> list[int]:
    """The turns of the blank pieces around a call's JSON. They may belong in another's string."""
    body = _body(draft)
    return [turn for turn in draft.pieces if not (body and body[0] <= turn <= body[-1])]
