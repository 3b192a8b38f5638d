"""Reads a message that is a list of blocks, each of which starts, grows by pieces and stops.

Anthropic, Bedrock and Gemini's Interactions API all stream so, under different names. The chunks
of Gemini's `generateContent` and of Ollama hold blocks that are already whole.
"""

from typing import Any

from toolsched.formats.drafts import CUT_OFF, MISFIT, WITHDRAWN, Draft, Transcript
from toolsched.formats.endings import EndKind, MessageEnd


class BlockReader:
    """A format's reader adds `feed`, which turns each of its events into the steps here."""

    def __init__(self) -> None:
        self.ended = False
        self.transcript = Transcript()
        self._by_index: dict[Any, Draft | None] = {}  # None for a block that takes no JSON
        self._stopped: set[Draft] = set()
        self._left_out: set[Draft] = set()
        self._last: Draft | None = None

    def add(self, index: Any, draft: Draft | None) -> Draft | None:
        """Note a block, which has a draft if it is a call. Returns the draft that stands for it."""
        if draft is None:
            self._last = self._by_index[index] = None
            return None
        draft.index, known = index, self._by_index.get(index)
        is_again = known and draft.id and (known.id, known.name) == (draft.id, draft.name)
        if known and is_again and known not in self._left_out:
            known.wholes += draft.wholes
            self._stopped.discard(known)
            return known
        if known and known.is_open and not known.is_json():  # either could own the next pieces
            known.fault = draft.fault = MISFIT
        (self.transcript.others if draft.is_hosted else self.transcript.drafts).append(draft)
        self._last = self._by_index[index] = draft
        return draft

    def add_whole(self, draft: Draft | None) -> None:
        """Note a block that has no index and needs no pieces. The message goes on after a call."""
        self.ended &= draft is None
        self.add(len(self.transcript.drafts), draft)

    def start(self, index: Any, draft: Draft | None) -> None:
        """Note a block whose pieces are still to come."""
        self.transcript.is_interleaved |= bool(self._last and self._last.is_open)
        if draft := self.add(index, draft):
            draft.is_open = True

    def extend(self, index: Any, piece: Any) -> None:
        """Note a piece of a call's arguments, or with `None` a piece of anything else."""
        draft = self._at(index)
        if draft and (piece is None or (piece and draft in self._stopped)):
            draft.fault, draft = draft.fault or MISFIT, None
        self.transcript.add(draft, piece)

    def stop(self, index: Any, *, is_left_out: bool = False) -> None:
        if draft := self._at(index):
            draft.is_open = False
            self._stopped.add(draft)
            if is_left_out:
                self._left_out.add(draft)

    def withdraw(self) -> None:
        """Void the calls so far, as the message begins again."""
        self.ended = False
        self._by_index.clear()
        for draft in reversed(self.transcript.drafts):
            if draft.fault == WITHDRAWN:
                break
            draft.fault = WITHDRAWN

    def take(self) -> list[Draft]:
        return self.transcript.take(self._is_complete)

    def close(self) -> Transcript:
        transcript = self.transcript
        # A block that is left out is not in the message, so the API would refuse an answer to it.
        transcript.drafts = [each for each in transcript.drafts if each not in self._left_out]
        transcript.sort()
        # Cut-off JSON may have been mended into a smaller valid object, so only the reason tells.
        if self._last and transcript.ending.kind is EndKind.CUT:
            self._last.fault = CUT_OFF
        return transcript

    def close_whole(self, ending: MessageEnd) -> Transcript:
        """Close a message that was not streamed. There, `{}` is what the model wrote."""
        self.transcript.end_with(ending)
        for draft in self.transcript.drafts:
            draft.wholes = draft.wholes or [{}]
        return self.close()

    def _at(self, index: Any) -> Draft | None:
        """The call at an index. No index means the latest, as long as the blocks come in turn."""
        if index is None and self._last and not self.transcript.is_interleaved:
            index = self._last.index
        return self._by_index.get(index)

    def _is_complete(self, draft: Draft) -> bool:
        """Whether a call may start early. A last block without JSON may have been cut off."""
        if draft.is_open or draft in self._left_out:
            return False
        return not (draft is self._last and draft.is_blank)
