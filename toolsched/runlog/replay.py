"""Reads runs back from their logs."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import AwareDatetime, BaseModel, Field, FiniteFloat, PrivateAttr, ValidationError

from toolsched.core.calls import Spill, Status
from toolsched.core.errors import ConfigError, StoreError
from toolsched.runlog import presence
from toolsched.runlog.log import VERSION, log_name
from toolsched.spill.policy import SpillPolicy
from toolsched.spill.store import Store, open_spill
from toolsched.values.text import label, problems

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TURN_LABELS = ("turn_name", "turn_tags", "turn_metadata")

LoggedStatus = Literal[Status, "running"]
# Nearer to the ends of the calendar, a time cannot be put in every zone.
_Moment = Annotated[
    AwareDatetime, Field(gt=datetime(2, 1, 1, tzinfo=UTC), lt=datetime(9999, 1, 1, tzinfo=UTC))
]


class LoggedCall(BaseModel):
    """The durable copy of one call. Until it settles, it is `running` or `interrupted`."""

    number: int = Field(description="Unique in the run, as ids need not be.")
    id: str
    tool: str
    parent: int | None = Field(default=None, description="The number of the call that made it.")
    scope: str | None = None
    turn: int | None = Field(default=None, description="The number of its batch in the run.")
    batch_id: str | None = None
    turn_name: str | None = None
    turn_tags: list[str] = Field(default_factory=list)
    turn_metadata: dict[str, Any] = Field(default_factory=dict)
    status: LoggedStatus = "interrupted"
    resumed: bool = Field(default=False, description="Its outcome is that of an earlier run.")
    wait: FiniteFloat | None = Field(
        default=None, description="Seconds until it started, or else ended."
    )
    cause: str | None = Field(default=None, description="Of its longest wait.")
    holder: str | None = Field(default=None, description="The other turn or run behind that.")
    started: _Moment | None = None
    ended: _Moment | None = None
    arguments: dict[str, Any] | str = Field(
        default_factory=dict, description="A preview, if they were spilled."
    )
    arguments_spill: Spill | None = None
    content: str = ""
    traceback: str | None = Field(default=None, description="If its tool raised.")
    spill: Spill | None = None
    approval: dict[str, str] | None = Field(
        default=None, description="Its `id` and, once answered, `decision`, `via`, `by` and `time`."
    )

    _policy: SpillPolicy = PrivateAttr()

    def full_content(self) -> str:
        """The whole text, whether it was spilled or inline.

        Raises:
            StoreError: The spill has been pruned or changed, or its store does not answer.
        """
        return self._read(self.spill) if self.spill else self.content

    def full_arguments(self) -> dict[str, Any]:
        """The whole arguments, whether they were spilled or inline."""
        spill = self.arguments_spill
        whole: Any = json.loads(self._read(spill)) if spill else self.arguments
        return dict(whole)

    def _read(self, spill: Spill) -> str:
        data = b"".join(open_spill(spill.locator, self._policy))
        if hashlib.sha256(data).hexdigest() != spill.sha256:
            raise StoreError(f"the spill at {spill.locator} has changed since it was written")
        return data.decode()


class LoggedRun(BaseModel):
    """A run as its log tells it. `state` is `None` while it runs, or if its process died."""

    id: str
    flow_run_id: str | None
    url: str | None = None
    name: str | None = None
    tags: list[str] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    scope: str | None = None
    host: str | None = None
    pid: int | None = None
    started: _Moment
    ended: _Moment | None = None
    state: str | None = None
    running: bool | None = Field(
        default=None, description="`None` if the log cannot tell, as a copy of an open one cannot."
    )
    calls: list[LoggedCall] = Field(default_factory=list)


def local_logs(home: Path, since: datetime | None = None) -> list[Path]:
    """Those written `since`, newest first."""
    written = {}
    for path in home.glob("runs/*.jsonl"):
        with suppress(FileNotFoundError):  # pruned just now
            written[path] = path.stat().st_mtime
    recent = (path for path in written if not since or written[path] >= since.timestamp())
    return sorted(recent, key=written.__getitem__, reverse=True)


def short_id(run_id: str) -> str:
    """The start of the id, and the suffix of a run that joined a flow run."""
    return run_id[:8] + run_id[36:]


def find_run(
    run: str | None,
    home: Path,
    policy: SpillPolicy,
    run_id_of: Callable[[UUID], str | None] = lambda _: None,
) -> LoggedRun:
    """A run from its log's path, or the start of its id or its flow run's; by default, the latest.

    It is looked for here, and then in a remote store. A copy there may be older than its flow run,
    so `run_id_of` gives the id of a flow run's run.
    """
    if run and Path(run).suffix.lower() == ".jsonl":
        return read_log(Path(run), policy)
    logs = {path.stem: path for path in local_logs(home)}
    if run is None:
        if not logs:
            raise ConfigError(f"no run has been logged in {home}")
        return read_log(next(iter(logs.values())), policy)
    if found := _pick(run, logs) or _pick_by_flow_run(run, logs):
        return read_log(logs[found], policy)
    store = Store(policy)
    copies = [] if store.is_local else [Path(name).stem for name in store.names("runs")]
    if not (found := _pick(run, copies)) and copies and _UUID.fullmatch(run):
        found = _pick(run_id_of(UUID(run)) or run, copies)
    if found:
        lines = b"".join(store.read_chunks(log_name(found))).splitlines(keepends=True)
        return _parse(lines, store.locator(log_name(found)), policy)
    raise ConfigError(f"no run's id starts with '{label(run)}'; `toolsched show` lists them")


def read_log(path: Path, policy: SpillPolicy) -> LoggedRun:
    try:
        with path.open("rb") as lines:
            is_held = presence.is_held(lines)
            inode = None if is_held is None else presence.inode(lines)
            return _parse(lines, path.name, policy, is_held=bool(is_held), inode=inode)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def _pick(start: str, ids: Iterable[str]) -> str | None:
    """A whole or short id wins, as it also starts the ids of runs that joined its flow run."""
    ids = sorted(ids)
    fitting = [each for each in ids if start in (each, short_id(each))]
    fitting = fitting or [each for each in ids if each.startswith(start)]
    if len(fitting) > 1:
        some = ", ".join(fitting[:5])
        raise ConfigError(f"'{label(start)}' fits {len(fitting)} runs, such as {some}")
    return fitting[0] if fitting else None


def _pick_by_flow_run(start: str, logs: dict[str, Path]) -> str | None:
    """Among the runs that began before their flow run, and so have an id of their own."""
    owners = {}
    for id_, path in logs.items():
        with suppress(OSError, ValueError, TypeError, KeyError), path.open("rb") as log:
            # The suffix is that of a run that joined the flow run.
            owners[json.loads(log.readline())["flow_run_id"] + id_[36:]] = id_
    return owners.get(_pick(start, owners) or "")


def _parse(
    lines: Iterable[bytes],
    name: str,
    policy: SpillPolicy,
    *,
    is_held: bool = False,
    inode: int | None = None,
) -> LoggedRun:
    events = _events(lines, name)
    calls: dict[int, dict[str, Any]] = {}
    try:
        header = next(events)
        is_original = inode is not None and inode == header.get("inode")
        run = header | {"started": header["time"]}
        run["running"] = is_held if is_held or is_original else None
        for event in events:
            if event["event"] == "end":
                run |= {"state": event["state"], "ended": event["time"], "running": False}
            else:
                moment = "started" if event["event"] == "start" else "ended"
                calls.setdefault(event["number"], {}).update(event | {moment: event["time"]})
        for fields in calls.values() if run["running"] else ():
            fields.setdefault("status", "running")
        _share_turn_labels(calls.values())
        # Sub-calls are numbered as they are made, and read best right after their program.
        order = sorted(calls, key=lambda number: (calls[number].get("parent") or number, number))
        logged = LoggedRun.model_validate(run | {"calls": [calls[number] for number in order]})
    except ConfigError:
        raise
    except ValidationError as error:
        raise ConfigError(f"{name} is damaged: {problems(error, 1)}") from None
    except (StopIteration, KeyError, TypeError, ValueError):
        raise ConfigError(f"{name} is not a toolsched run log") from None
    for call in logged.calls:
        call._policy = policy
    return logged


def _share_turn_labels(calls: Collection[dict[str, Any]]) -> None:
    """Give every call of a turn the labels that the log has with only one of them."""
    labels = defaultdict[object, dict[str, Any]](dict)
    for call in calls:
        labels[call.get("turn")] |= {key: call[key] for key in _TURN_LABELS if key in call}
    for call in calls:
        call |= labels[call.get("turn")]


def _events(lines: Iterable[bytes], name: str) -> Iterator[dict[str, Any]]:
    torn = None
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        if torn:
            raise ConfigError(f"line {torn} of {name} is damaged: it is not one JSON object")
        try:
            event = dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            torn = number  # no error if it is the last: the process died while writing it
            continue
        if isinstance(version := event["v"], int) and version > VERSION:
            raise ConfigError(f"{name} has format version {version}; upgrade toolsched to read it")
        if version != VERSION or event["event"] not in ("run", "start", "settle", "end"):
            raise ConfigError(f"line {number} of {name} is not an event of a run log")
        yield event
