"""OpenAI Responses. Takes a response, its list of output items, or one such item."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from toolsched.core.calls import Result
from toolsched.formats import common, limits
from toolsched.formats.common import Answers, Json, field, items
from toolsched.formats.drafts import CUT_OFF, MISFIT, WITHDRAWN, Draft, Transcript, qualified
from toolsched.formats.endings import EndKind, MessageEnd, ending
from toolsched.values.text import label

_CALLS = ("function_call", "custom_tool_call")
_FOR_THE_HOST = (
    "shell_call",
    "local_shell_call",
    "apply_patch_call",
    "computer_call",
    "mcp_approval_request",
)
_ARGUMENTS = ("response.function_call_arguments", "response.custom_tool_call_input")

LIMITS = limits.OPENAI_RESPONSES


def definition(name: str, description: str, schema: Json) -> Json:
    return {
        "type": "function",
        "name": name,
        "description": description,
        "parameters": schema,
        "strict": False,  # the default would make every optional argument required
    }


def owns(message: Any) -> bool:
    kinds = (field(item, "type") for item in items(message) or [message])
    is_output = any(kind in (*_CALLS, *_FOR_THE_HOST, "reasoning") for kind in kinds)
    is_other_output = any(map(_is_text_or_hosted, items(message)))
    is_whole = field(message, "object") == "response" or isinstance(field(message, "output"), list)
    return is_output or is_other_output or is_whole


def _is_text_or_hosted(item: Any) -> bool:
    kind = common.text(field(item, "type"))
    return kind == "message" or (
        kind.endswith("_call") and field(item, "status", "call_id") is not None
    )


def transcribe(message: Any) -> Transcript:
    is_item = field(message, "type") is not None and field(message, "output") is None
    output = [message] if is_item else items(message, "output") or items(message)
    transcript = Transcript(ending=MessageEnd() if is_item else _ending(message))
    for index, item in enumerate(output):
        if field(item, "type") in _CALLS:
            transcript.drafts.append(draft := Draft(index=index))
            _finish(draft, item)
            if field(item, "status") == "in_progress" and not field(message, "status"):
                transcript.end_with(ending("in_progress"))  # the items of an SDK's snapshot
    return _closed(transcript, output)


def _ending(response: Any) -> MessageEnd:
    reason = field(field(response, "incomplete_details"), "reason")
    return max(ending(field(response, "status")), ending(reason))


def _closed(transcript: Transcript, output: Sequence[Any]) -> Transcript:
    if transcript.drafts and transcript.ending.kind is EndKind.CUT:
        transcript.drafts[-1].is_open |= field(output[-1] if output else None, "type") in _CALLS
    parts = (part for item in output for part in items(item, "content"))
    if any(field(part, "type") == "refusal" for part in parts):
        transcript.ending = ending("refusal")
    answers = (item for item in output if common.text(field(item, "type")).endswith("_output"))
    # A server that runs functions itself lists each with its output.
    transcript.answered = {_call_id(item) for item in answers} - {""}
    transcript.unanswered = [
        item
        for item in output
        if _is_for_the_host(item) and _call_id(item) not in transcript.answered
    ]
    if barrier := next(filter(is_barrier, transcript.unanswered), None):
        _skip_behind(barrier, output, transcript.drafts)
    return transcript


def _call_id(item: Any) -> str:
    return common.text(field(item, "call_id"))


def is_barrier(item: Any) -> bool:
    """Whether later calls must follow an item. What the host runs may change anything."""
    return _is_for_the_host(item) and field(item, "type") != "tool_search_call"


def _skip_behind(barrier: Any, output: Sequence[Any], drafts: list[Draft]) -> None:
    """Skip every call that the output does not list ahead of an item that has yet to be run."""
    earlier = takewhile(lambda item: item is not barrier, output)
    ahead = Counter(_call_id(item) for item in earlier if field(item, "type") in _CALLS)
    kind = label(common.text(field(barrier, "type")))
    for draft in drafts:
        ahead[draft.id] -= 1
        if ahead[draft.id] < 0:
            draft.skip = f"it must follow the {kind}, which had not run yet. Send the call again"


def _is_for_the_host(item: Any) -> bool:
    """Whether the host must answer this item. An unknown kind counts if it has a `call_id`."""
    kind = common.text(field(item, "type"))
    is_hosted = (
        kind == "clock_call"
        or field(item, "execution") == "server"
        or field(field(item, "environment"), "type") == "container_reference"
    )
    is_call = kind in _FOR_THE_HOST or (kind.endswith("_call") and bool(field(item, "call_id")))
    return is_call and not is_hosted and kind not in _CALLS


def _head(draft: Draft, item: Any) -> None:
    """Note all that an item says but its arguments."""
    name, namespace = common.text(field(item, "name")), field(item, "namespace")
    if name and draft.name not in ("", name):
        draft.fault = MISFIT
    draft.id, draft.name = _call_id(item) or draft.id, name or draft.name
    draft.is_freeform = field(item, "type") == "custom_tool_call"
    if caller := field(item, "caller"):
        draft.is_for_code = common.is_for_code(item)
        members = {key: field(caller, key) for key in ("type", "caller_id")}
        draft.echo["caller"] = {key: value for key, value in members.items() if value}
    if namespace:  # the host may have put plain `definitions` in it
        draft.routes = (*qualified(namespace, draft.name), draft.name)
        if not draft.is_freeform:
            draft.echo |= {"name": draft.name, "namespace": namespace}


def _finish(draft: Draft, item: Any) -> None:
    _head(draft, item)
    _state(draft, common.arguments(item))
    draft.is_open = False
    if field(item, "status") in ("in_progress", "incomplete", "failed", "cancelled"):
        draft.fault = draft.fault or CUT_OFF
    elif field(item, "status") == "completed" and draft.fault == CUT_OFF:
        draft.fault = None


def _state(draft: Draft, arguments: Any) -> None:
    """Note a call's whole arguments.

    They replace an earlier statement that is only their start, and pieces that cannot be read.
    Anything else is kept beside them, so that the check sees whether the statements differ.
    """
    if isinstance(arguments, str) and draft.says_something(arguments):
        draft.wholes = [each for each in draft.wholes if not arguments.startswith(str(each))]
    draft.wholes.append(arguments)
    if draft.pieces and draft.says_something(arguments):
        text = draft.text
        if draft.says_something(text) and not common.text(arguments).startswith(text):
            draft.wholes.append(text)
        draft.pieces.clear()


def answer(answers: Answers) -> list[Json]:
    return [
        {
            "type": f"{'function' if request.freeform is None else 'custom_tool'}_call_output",
            "call_id": result.id,
            "output": _output(result),
            **request.echo,
        }
        for request, result in answers
    ]


def _output(result: Result) -> str | list[Json]:
    text = common.output(result)
    urls = [f"data:{image.mime_type};base64,{common.encoded(image)}" for image in result.images]
    images = [{"type": "input_image", "image_url": url} for url in urls]
    return [{"type": "input_text", "text": text}, *images] if images else text


def owns_event(event: Any) -> bool:
    return common.text(field(event, "type")).startswith("response.")


class ResponsesReader:
    """Reads a response's events, which state each call up to four times.

    It is in deltas, at their end, in an item and in the response. Any whole statement will do,
    and all must agree.
    """

    def __init__(self) -> None:
        self.ended = False
        self.transcript = Transcript()
        self._by_index: dict[Any, Draft] = {}
        self._by_id: dict[str, Draft] = {}
        self._by_item: dict[tuple[Any, Any], Draft] = {}
        self._done: dict[tuple[Any, Any], Any] = {}
        self._output: Sequence[Any] = ()
        self._has_barrier = False

    def feed(self, event: Any) -> list[Draft]:
        about, _, step = common.text(field(event, "type")).rpartition(".")
        index, item = field(event, "output_index"), field(event, "item")
        if about == "response" and step in ("completed", "incomplete"):
            response = field(event, "response")
            self.ended, self._output = True, items(response, "output")
            self.transcript.end_with(max(ending(step), _ending(response)))
        elif about in _ARGUMENTS:
            draft = self._by_item.get((index, field(event, "item_id"))) or self._at(index, "")
            if step == "delta":
                self.transcript.add(draft, field(event, "delta"))
            else:
                _state(draft, field(event, "arguments", "input"))
        elif about == "response.output_item":
            if step == "done":
                self._done[index, field(item, "id")] = item
            if field(item, "type") in _CALLS:
                self._note(index, item, is_done=step == "done")
            self._has_barrier |= is_barrier(item)
        if self._has_barrier:  # only `close` can tell which calls stand behind one
            return []
        return self.transcript.take(lambda draft: not (draft.is_open or draft.is_blank))

    def close(self) -> Transcript:
        """The response's own list of items is the message. Some servers leave it empty."""
        transcript, streamed = self.transcript, self.transcript.drafts
        listed = self._listed()
        for draft in streamed:
            is_stated = any(map(draft.says_something, draft.wholes))
            if not (is_stated or draft.is_open) and draft.says_something(draft.text):
                draft.fault = draft.fault or MISFIT  # the item denies what the deltas say
        by_id = {draft.id: draft for draft in listed if draft.id}
        unlisted = []
        for draft in (each for each in streamed if each not in listed):
            if same := by_id.get(draft.id):  # streamed more often than it is listed
                same.wholes += draft.wholes
                continue
            if not (draft.name or draft.id):
                transcript.others.append(draft)
                continue
            if self._output or (draft.is_open and not any(map(draft.says_something, draft.wholes))):
                draft.fault = WITHDRAWN if self._output else CUT_OFF
            unlisted.append(draft)
        transcript.drafts = [*listed, *unlisted]
        if not self._output:
            transcript.sort()
        return _closed(transcript, self._output or self._done_items())

    def _done_items(self) -> list[Any]:
        """The items that were streamed to their end, in the order of their indexes."""
        places = list(self._done)
        if all(isinstance(index, int) for index, _ in places):
            places.sort(key=lambda place: place[0])
        return [self._done[place] for place in places]

    def _listed(self) -> dict[Draft, None]:
        """The response's calls in order, each joined to what was streamed of it."""
        streamed: dict[Any, list[Draft]] = {}
        for draft in reversed(self.transcript.drafts):
            streamed.setdefault(draft.id or (draft.index,), []).append(draft)
        listed: dict[Draft, None] = {}
        for index, item in enumerate(self._output):
            if field(item, "type") in _CALLS:
                found = streamed.get(_call_id(item)) or streamed.get((index,))
                draft = found.pop() if found else Draft(index=index)
                _finish(draft, item)
                listed[draft] = None
        return listed

    def _note(self, index: Any, item: Any, *, is_done: bool) -> None:
        draft = self._at(index, _call_id(item))
        self._by_item[index, field(item, "id")] = self._by_item[None, field(item, "id")] = draft
        if is_done:
            _finish(draft, item)
        else:
            _head(draft, item)
            if not draft.is_freeform and draft.says_something(field(item, "arguments")):
                draft.wholes.append(field(item, "arguments"))
        self._by_id[draft.id] = draft

    def _at(self, index: Any, call_id: str) -> Draft:
        """The call at an index, unless the id shows that the server numbers its items otherwise."""
        known = self._by_index.get(index)
        if known and (not call_id or known.id in ("", call_id)):
            return known
        if known and (moved := self._by_id.get(call_id)):
            return moved
        draft = self._by_index[index] = Draft(index=index, is_open=True)
        self.transcript.drafts.append(draft)
        return draft


reader = ResponsesReader
