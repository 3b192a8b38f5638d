"""`Turn`: one delivery of a batch with a `batch_id`, from taking its record to releasing it."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from toolsched.core.calls import DENIED, UNKNOWN_EFFECT, Call, Outcome
from toolsched.core.errors import (
    ConfigError,
    PlanError,
    ServerError,
    StoreError,
    ToolschedError,
    TurnError,
)
from toolsched.spill.store import Store
from toolsched.threads import (
    PerProcess,
    new_future,
    run_in_background,
    run_in_thread,
    shielded,
    start_on_worker,
    start_thread,
    wait_done,
    wait_shielded,
)
from toolsched.turns.call_state import AskedApproval, CallState, Spill, StoredOutcome
from toolsched.turns.owner import SILENCE_SECONDS, Heartbeat, Owner, is_gone, this_process
from toolsched.turns.record import READERS, TurnRecord, turn_key
from toolsched.turns.registry import Registry, store_id
from toolsched.turns.store_check import check_exclusive
from toolsched.values.text import label

_FIRST_PAUSE = 0.01
# A death shows at once on this machine, and only after a long silence on any other.
_LONGEST_PAUSE_HERE, _LONGEST_PAUSE_ELSEWHERE = 1, 3
_UNSTORED = "the call is not repeatable, and its start could not be stored"

# A turn that the store failed to open may be ours all the same, if only the reply was lost. That
# befalls the first turns of an outage, so only so many keep trying to release it.
_unopened = PerProcess(partial(threading.Semaphore, 100))


def checked_batch_id(batch_id: object) -> str:
    if not str(batch_id).strip():  # an unset variable, which would join unrelated batches
        raise PlanError("batch_id is empty; name the batch, or leave batch_id out")
    return str(batch_id)


class Turn:
    """Calls are known by their position. Once the store has failed, only repeatable ones start.

    `failure` gets the error that ends the whole delivery, for its batch to stop on and raise.
    `within` has the keys of the turns whose tools run this one.
    """

    def __init__(
        self,
        store: Store,
        scope: str | None,
        batch_id: str,
        within: frozenset[str],
        warn: Callable[[str], None],
    ) -> None:
        self.batch_id = checked_batch_id(batch_id)
        self.key = turn_key(scope, self.batch_id)
        if self.key in within:
            raise PlanError(
                f"batch_id '{label(self.batch_id)}' is that of a turn around this one; "
                "name an inner turn after its call's IdempotencyKey"
            )
        self.failure: Future[ToolschedError] = new_future()
        self.is_open = False
        self._store = store
        self._warn = warn
        self._record = TurnRecord(store, scope, self.batch_id, this_process(), within)
        self._heartbeat = Heartbeat.of(store)
        self._is_ours = self._store_has_failed = self._is_over = False
        self._registered: Future[str | None] | None = None
        self._before_start: dict[int, CallState] = {}
        self._unended: set[int] = set()
        self._stragglers: list[Future[None]] = []
        self._lock = threading.Lock()
        self._is_saving = False
        self._next_save: Future[bool] | None = None

    @property
    def record_key(self) -> str:
        """The name of the record's folder, by which pruning knows it."""
        return self._record.folder.rpartition("/")[2]

    async def has_come_before(self) -> bool:
        """In doubt, it has."""
        try:
            return await run_in_thread(self._record.exists)
        except StoreError:
            return True

    async def open(
        self,
        calls: Sequence[Call],
        repeatable: Sequence[bool | None],
        ordered_writes: Sequence[int],
        timeout: float,
        cancelled: Future[None],
    ) -> dict[int, Outcome]:
        """Become the owner, and return the outcomes that earlier deliveries have left.

        A call that was skipped, or failed and is repeatable, gets another try, unless a person has
        denied it, this delivery has joined another, or a later one of `ordered_writes` has run.
        `close` must always follow.

        Raises:
            PlanError: The id was used for other calls.
            TurnError: Another delivery still has the turn after `timeout`, or at a cancel.
        """
        recalled: dict[int, Outcome] = {}
        try:
            if self._store.is_s3:
                await run_in_thread(check_exclusive, self._store)
            has_joined = await self._acquire(calls, timeout, cancelled)
        except StoreError as error:
            self._note(error)
        else:
            self._is_ours = True
            self._heartbeat.add(self)
            if self._record.calls:
                ran = [at for at in ordered_writes if self._record.state(at).has_run]
                retry_from = len(calls) if has_joined else max(ran, default=0)
                recalled = await run_in_thread(self._recall, repeatable, retry_from)
        self._unended, self.is_open = set(range(len(calls))) - recalled.keys(), True
        return recalled

    def register(self, registry: Registry, *, needs_server: bool) -> None:
        """Begin to check that no other store keeps this turn. Writes wait for the answer."""
        check = self._check_store(registry, needs_server=needs_server)
        self._registered = run_in_background(check, contextvars.Context())

    async def may_write(self) -> Outcome | None:
        """Wait for that check, and say how a write ends if it may not run."""
        if self._registered:
            await wait_done(self._registered)
        refusal = self._registered and self._registered.result()
        return Outcome.skipped(refusal) if refusal else None

    def inputs(self, position: int) -> str | None:
        return self._record.state(position).inputs

    def note_inputs(self, position: int, digest: str) -> None:
        """It is stored with the call's start or end."""
        state = self._record.state(position)
        self._record.update(position, state.model_copy(update={"inputs": digest}))

    def approval(self, position: int) -> AskedApproval | None:
        return self._record.state(position).approval

    async def ask(self, position: int, approval: AskedApproval) -> None:
        """Note a question before it is put. Raises `StoreError`."""
        self._record.update(position, self._record.state(position).asked(approval))
        if self._store_has_failed or not await self._save():
            raise StoreError("the batch's resume record cannot be kept")

    async def start(self, position: int, *, repeatable: bool) -> Outcome | None:
        """Store that a call starts, or say how it ends without running."""
        state = self._before_start[position] = self._record.state(position)
        self._record.update(position, state.starting(repeatable=repeatable))
        if not self._store_has_failed and await self._save():
            return None
        if repeatable and not (state.approval or self.failure.done()):
            return None
        self._record.update(position, self._before_start.pop(position))
        if self._is_ours:
            return Outcome.skipped(_UNSTORED)
        unread = f"{_UNSTORED}. An earlier run of this batch may have run it"
        return replace(Outcome.skipped(unread), doubt=UNKNOWN_EFFECT)

    def take_back(self, position: int) -> None:
        """Undo `start` for a call that has not run after all, or is to go on later."""
        if (state := self._before_start.pop(position, None)) is not None:
            self._record.update(position, state)

    def note_skip(self, position: int, outcome: Outcome) -> None:
        """It is stored before any later write starts."""
        if self._is_ours and not self._store_has_failed:
            skip = StoredOutcome.of(outcome, lambda _: None)
            self._record.update(position, self._record.state(position).skipped(skip))

    async def finish(
        self, position: int, outcome: Outcome, spill: Spill, *, is_quick: bool = False
    ) -> None:
        """Store how a call has ended, if that is known for good. A quick outcome has no spill."""
        if self._is_ours and outcome.status in ("ok", "error"):
            if is_quick:
                stored = StoredOutcome.of(outcome, spill)
            else:
                await wait_shielded(spilling := start_thread(StoredOutcome.of, outcome, spill))
                stored = spilling.result()
            self._record.update(position, self._record.state(position).ended(stored))
            self._unended.discard(position)
            self._is_over = not self._unended  # the last end is the release too
            # The end of a write is worth trying even a store that has failed.
            if position in self._before_start or not self._store_has_failed:
                await self._save()

    def finish_later(
        self,
        position: int,
        outcome: Future[Outcome | None],
        complete: Callable[[Outcome], Outcome],
        spill: Spill,
    ) -> None:
        """Keep the turn while a write that was given up on still runs, and store how it ends.

        Another delivery then gets its true result, and not `interrupted`.
        """

        async def finish() -> None:
            await wait_done(outcome)
            if (late := outcome.result()) and late.status == "pending":
                self.take_back(position)
            elif late:
                await self.finish(position, complete(late), spill)

        self._stragglers.append(run_in_background(finish(), contextvars.Context()))

    async def close(self) -> None:
        """Release the turn: now if possible, and otherwise in the background."""
        if all(each.done() for each in self._stragglers) and not self._store_has_failed:
            self._is_over = True
            if not self._record.may_be_ours or await self._save():
                return self._heartbeat.discard(self)
        releasing = run_in_background(self._release_later(), contextvars.Context())
        releasing.add_done_callback(lambda _: self._heartbeat.discard(self))
        return None

    async def _acquire(self, calls: Sequence[Call], timeout: float, stop: Future[None]) -> bool:
        """Take the turn, and say whether that meant waiting for another delivery."""
        began = trusted_from = time.monotonic()
        owner, pause, is_told = None, _FIRST_PAUSE, False

        def has_died(owner: Owner, last_entry: str) -> bool:
            return time.monotonic() >= trusted_from and is_gone(self._store, owner, last_entry)

        while True:
            try:
                found = await shielded(start_on_worker(self._record.acquire, calls, has_died))
            except StoreError:
                if not owner:
                    raise
                # A store that is away takes no heartbeat either, so the owner's silence is no sign.
                trusted_from = time.monotonic() + SILENCE_SECONDS
            else:
                if not found:
                    return owner is not None
                owner = found
            waited, what = time.monotonic() - began, f"the turn '{label(self.batch_id)}'"
            if waited >= timeout or await wait_done(stop, min(pause, timeout - waited)):
                raise TurnError(
                    f"{what} is still running in {owner}, after {waited:.0f} s. Send it again later"
                )
            if waited > 1 and not is_told:
                is_told = True
                self._warn(f"Waiting for {what}, which {owner} is running.")
            is_here = owner.machine == this_process().machine
            pause = min(1.4 * pause, _LONGEST_PAUSE_HERE if is_here else _LONGEST_PAUSE_ELSEWHERE)

    def _recall(self, repeatable: Sequence[bool | None], retry_from: int) -> dict[int, Outcome]:
        def recall(at: int) -> Outcome | None:
            state, read = self._record.state(at), self._store.read_whole
            last = state.skip or state.outcome
            if last and (at < retry_from or last.doubt == DENIED):
                return last.load(read)
            if state.skip:
                self._record.update(at, state.skipped(None))
            return state.recall(repeatable[at], read)

        known = list(self._record.calls)
        with ThreadPoolExecutor(READERS) as pool:
            found = zip(known, pool.map(recall, known), strict=True)
            return {at: outcome for at, outcome in found if outcome}

    async def _check_store(self, registry: Registry, *, needs_server: bool) -> str | None:
        """Why no write may run, if so."""
        try:
            ours = await asyncio.wrap_future(start_on_worker(store_id, self._store))
            theirs = await asyncio.wrap_future(registry.register(self.key, ours))
        except StoreError as error:
            self._note(error)
            return None  # the start of a write that must not run twice now fails
        except ServerError as error:
            return str(error) if needs_server else None
        if theirs == ours:
            return None
        self._fail(
            ConfigError(
                f"the turn '{label(self.batch_id)}' was begun by a process with another store "
                f"than {self._store.root}, so its record is out of reach and its writes could run "
                "twice. Give all processes one spill.url, such as an S3 bucket, or send the turn "
                "to the machine that began it"
            )
        )
        return "another store keeps its turn"

    async def _release_later(self) -> None:
        """Until it succeeds, other deliveries wait for this process."""
        for each in self._stragglers:
            await wait_done(each)
        self._is_over = True
        if not (self._is_ours or _unopened.get().acquire(blocking=False)):
            return
        pause = 1
        while self._record.may_be_ours and not await self._save():
            await asyncio.sleep(pause)
            pause = min(2 * pause, 30)
        if not self._is_ours:
            _unopened.get().release()

    async def _save(self) -> bool:
        """Commit the record, and say whether that worked. Calls that ask meanwhile share one."""
        with self._lock:
            saved = self._next_save = self._next_save or new_future()
            if not self._is_saving:
                start_on_worker(self._commit_while_asked)
                self._is_saving = True
        await wait_shielded(saved)
        return saved.result()

    def _commit_while_asked(self) -> None:
        while True:
            with self._lock:
                saved, self._next_save = self._next_save, None
                self._is_saving = saved is not None
            if not saved:
                return
            try:
                if self._record.may_be_ours or self.failure.done():
                    self._record.commit(release=self._is_over)
            except TurnError as error:
                self._fail(error)
                saved.set_result(False)
            except Exception as error:
                self._note(error)
                saved.set_result(False)
            else:
                saved.set_result(True)

    def _note(self, error: Exception) -> None:
        if not self._store_has_failed:
            self._store_has_failed = True
            self._warn(f"The batch's resume record cannot be kept: {error}")

    def _fail(self, error: ToolschedError) -> None:
        with suppress(InvalidStateError):  # the first stands
            self.failure.set_result(error)
