"""OpenAI Chat Completions. A tool message holds text only."""

from collections.abc import Sequence
from typing import Any

from toolsched.formats import common, limits
from toolsched.formats.common import Answers, Json, field, first, items
from toolsched.formats.drafts import MISFIT, Draft, Transcript
from toolsched.formats.endings import EndKind, MessageEnd, ending, spelled

LIMITS = limits.OPENAI_CHAT


def definition(name: str, description: str, schema: Json) -> Json:
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def owns(message: Any) -> bool:
    is_choice = field(field(message, "message"), "role", "tool_calls") is not None
    is_calls = any(field(call, "function", "custom") for call in items(message))
    return is_choice or is_calls or field(message, "choices", "tool_calls") is not None


def transcribe(message: Any) -> Transcript:
    choice = first(message, "choices") or message
    said = field(choice, "message") or choice
    calls = items(said, "tool_calls") or items(message)
    is_streamed = any(field(call, "index") is not None for call in calls)  # as deltas have one
    is_choice = said is not choice
    end = common.final_ending(choice, "finish_reason", is_from_provider=is_streamed and is_choice)
    transcript = Transcript(ending=max(_refusal(said), end))
    for call in calls:
        draft = _draft(call)
        draft.wholes.append(_arguments(call))
        draft.awaits_arguments = is_streamed and not is_choice  # nothing says that the stream ended
        transcript.drafts.append(draft)
    return _closed(transcript, field(said, "function_call"))


def _draft(call: Any) -> Draft:
    return Draft(
        id=common.text(field(call, "id")),
        name=common.text(field(field(call, "custom", "function"), "name")),
        is_freeform=bool(field(call, "custom")),
        is_for_code=common.is_for_code(call),
    )


def _arguments(call: Any) -> Any:
    return common.arguments(field(call, "custom", "function"), call)


def _refusal(said: Any) -> MessageEnd:
    return ending("refusal" if field(said, "refusal") else None)


def _closed(transcript: Transcript, legacy_call: Any) -> Transcript:
    if transcript.ending.kind is EndKind.CUT:
        for draft in transcript.drafts:  # all the heads may have come ahead of any arguments
            draft.is_open, draft.awaits_arguments = draft is transcript.drafts[-1], True
    if not transcript.drafts and field(legacy_call, "name"):  # `definitions` never asks for one
        transcript.unanswered.append(legacy_call)
    return transcript


def answer(answers: Answers) -> list[Json]:
    return [
        {"role": "tool", "tool_call_id": result.id, "content": common.output(result)}
        for _, result in answers
    ]


def owns_event(event: Any) -> bool:
    return field(field(event, "chunk") or event, "choices") is not None


class ChatReader:
    """Reads chunks. Compatible servers drop, repeat and renew labels, so no one label is trusted.

    Only a name, or an index that is new, opens a call. No finish reason closes one.
    """

    def __init__(self) -> None:
        self.ended = False
        self.transcript = Transcript()
        self._by_index: dict[Any, Draft] = {}
        self._by_id: dict[str, Draft] = {}
        self._by_both: dict[tuple[Any, str], Draft] = {}
        self._displaced: dict[Draft, Draft] = {}  # for a call, the one whose index it opened at
        self._overtaken: list[Draft] = []  # calls that may go on, though a later one has opened
        self._legacy: dict[str, list[str]] = {"name": [], "arguments": []}

    def feed(self, event: Any) -> list[Draft]:
        transcript, choice = self.transcript, first(field(event, "chunk") or event, "choices")
        said, reason = field(choice, "delta"), spelled(field(choice, "finish_reason"))
        before = len(transcript.drafts)
        for at, delta in enumerate(items(said, "tool_calls")):
            self._extend(delta, is_beside_another=at > 0)
        if legacy_call := field(said, "function_call"):
            for key, pieces in self._legacy.items():
                pieces.append(common.text(field(legacy_call, key)))
        transcript.end_with(max(_refusal(said), ending(reason)))
        if reason:
            self._restate(items(field(choice, "message"), "tool_calls"))
            self.ended = reason != "error"  # how some compatible servers report a failure
        return transcript.take(self._is_complete) if len(transcript.drafts) > before else []

    def close(self) -> Transcript:
        transcript, drafts = self.transcript, self.transcript.drafts
        # Pieces with neither name nor id are no call that an answer could address.
        transcript.others += [each for each in drafts if not (each.name or each.id)]
        transcript.drafts = [each for each in drafts if each.name or each.id]
        transcript.sort()
        # Some servers say "stop" after every chunk, so it does not show that nothing was to come.
        if transcript.drafts and transcript.ending.kind is EndKind.NORMAL:
            transcript.drafts[-1].awaits_arguments = True
        legacy = {key: "".join(pieces) for key, pieces in self._legacy.items()}
        return _closed(transcript, legacy)

    def _is_complete(self, draft: Draft) -> bool:
        return draft is not self.transcript.drafts[-1] and bool(draft.name) and draft.is_json()

    def _restate(self, calls: Sequence[Any]) -> None:
        """Note the whole calls that some servers add to the last chunk. The deltas must agree."""
        drafts = self.transcript.drafts
        for at, call in enumerate(calls):
            new = _draft(call)
            if at == len(drafts):
                drafts.append(new)
            draft = drafts[at] if drafts[at].id == new.id else self._by_id.get(new.id, drafts[at])
            draft.wholes.append(_arguments(call))
            if draft.name != new.name:
                draft.fault = MISFIT

    def _extend(self, delta: Any, *, is_beside_another: bool) -> None:
        """Add a delta to the call that it continues or opens, and remember its labels."""
        new, piece = _draft(delta), _arguments(delta)
        new.index = field(delta, "index")
        if not (new.name or new.id) and piece in (None, ""):
            return
        if not new.name:
            draft = self._nameless(new)
        elif is_beside_another and not new.id and new.index is None:  # a list of whole calls
            draft = new
        else:
            draft = self._named(new)
        if draft is new:
            self._overtaken += self.transcript.drafts[-1:]
            self.transcript.drafts.append(new)
            if new.index in self._by_index:
                self._displaced[new] = self._by_index[new.index]
        if draft:
            draft.id = draft.id or new.id
            draft.is_freeform |= new.is_freeform
            if new.index is not None:
                self._by_index[new.index] = draft
                draft.index = new.index if draft.index is None else draft.index
            if draft.id:
                self._by_id[draft.id] = self._by_both[draft.index, draft.id] = draft
        if draft is new or piece:
            self.ended = False
        self.transcript.add(draft, piece)

    def _named(self, new: Draft) -> Draft:
        """The call that a delta with a name belongs to, which is `new` unless it repeats a head."""
        if new.index is not None:
            known = self._by_both.get((new.index, new.id)) or self._by_index.get(new.index)
        else:
            known = self._by_id.get(new.id) or next(reversed(self.transcript.drafts), None)
        if not known or (new.id and known.id and known.name and new.id != known.id):
            return new
        if known.name == new.name:
            return known
        if known.is_blank or not known.name:
            known.name += new.name  # a name may come in pieces too
        elif known.is_json() and not new.id:
            return new
        else:
            known.fault = MISFIT
        return known

    def _nameless(self, new: Draft) -> Draft | None:
        """The call that a delta without a name continues, or `None` if several could be meant."""
        if known := self._by_both.get((new.index, new.id)):
            return known
        by_id, by_index = self._by_id.get(new.id), self._by_index.get(new.index)
        if by_id and by_index and by_id is not by_index:
            return None
        if known := by_id or by_index or self._renumbered(new.index):
            return known
        drafts = self.transcript.drafts
        if not drafts or (new.index is not None and (new.id or drafts[-1].index is not None)):
            return new
        while self._overtaken and self._overtaken[-1].is_json():
            self._overtaken.pop()
        return None if self._overtaken else drafts[-1]

    def _renumbered(self, index: Any) -> Draft | None:
        """The call whose place a new index names, if it opened at another call's index."""
        drafts = self.transcript.drafts
        if not (self._displaced and isinstance(index, int) and isinstance(drafts[0].index, int)):
            return None
        place = index - drafts[0].index
        if not (0 <= place < len(drafts) and (owner := self._displaced.get(drafts[place]))):
            return None
        draft = drafts[place]
        # What it holds so far must be neither all of its own arguments nor some of the other's.
        if draft.says_something(draft.text) or not (draft.is_blank or owner.is_json()):
            return None
        del self._displaced[draft]
        if self._by_index[draft.index] is draft:
            self._by_index[draft.index] = owner
        draft.index = index
        return draft


reader = ChatReader
