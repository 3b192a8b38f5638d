"""Answering approvals: the commands `approvals`, `approve` and `deny`, and the prompt of `run`."""

import os
import select
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TYPE_CHECKING

import psutil

from toolsched import backends
from toolsched.cli.flags import Flag
from toolsched.cli.terminal import complain, emit_json, err, say
from toolsched.core.approvals import Approval, as_text
from toolsched.core.errors import ToolschedError
from toolsched.events.event import Event, details_of
from toolsched.events.listeners import listening
from toolsched.localserver.control import sign_in_link
from toolsched.runtime.config import Config
from toolsched.settings import load_settings, or_none
from toolsched.spill.store import Store
from toolsched.turns.approvals import Approvals, InScope, any_scope
from toolsched.turns.questions import Answer
from toolsched.values.text import label

if TYPE_CHECKING:
    from rich.progress import Progress

_GLANCE_SECONDS = 0.1


def approvals(*, scope: str | None = None, json: Flag = False) -> None:
    """List the calls that wait for a person, oldest first.

    Args:
        scope: List only those of this scope.
        json: Print the list as JSON.
    """
    found = _approvals().open(_only(scope))
    if json:
        return emit_json([each.model_dump(mode="json") for each in found])
    for each in found:
        say(f"{each.id}, asked {each.asked.astimezone():%Y-%m-%d %H:%M:%S}")
        form = each.url and sign_in_link(load_settings().home, each.url)
        say(_indented(each) + (f"\n  Form:   {form}\n" if form else "\n"))
    how = "Answer with `toolsched approve ID` or `toolsched deny ID --reason TEXT`."
    return say(how if found else "No call waits for approval.")


def approve(id: str, /, *, by: str | None = None, scope: str | None = None) -> None:
    """Let a waiting call run, once.

    Args:
        id: As `toolsched approvals` lists it.
        by: Who has decided, for the log. By default, your user name.
        scope: Refuse an approval of any other scope.
    """
    _answer(id, Answer(decision="approved", via="cli", by=by or _user()), scope)


def deny(id: str, /, *, reason: str = "", by: str | None = None, scope: str | None = None) -> None:
    """Have a waiting call skipped.

    Args:
        id: As `toolsched approvals` lists it.
        reason: What the model is told.
        by: Who has decided, for the log. By default, your user name.
        scope: Refuse an approval of any other scope.
    """
    _answer(id, Answer(decision="denied", via="cli", by=by or _user(), reason=reason), scope)


def _answer(id_: str, answer: Answer, scope: str | None) -> None:
    approval = _approvals().answer(id_, answer, _only(scope))
    say(f"{answer.decision.title()}: {label(approval.tool)}, call {label(approval.call_id)}.")


def _approvals() -> Approvals:
    settings = load_settings()
    return backends.approvals(settings, Store(settings.spill))


def _only(scope: str | None) -> InScope:
    return any_scope if scope is None else lambda each: each == or_none(scope)


def _user() -> str:
    return psutil.Process().username()


@contextmanager
def asking_at_the_terminal(config: Config, progress: "Progress") -> Iterator[None]:
    """Put the run's questions to the person who started it, one at a time, if one is there."""
    if not (os.isatty(0) and os.isatty(2) and os.name == "posix"):
        yield
        return
    questions: SimpleQueue[tuple[Approval, Future[Answer]] | None] = SimpleQueue()

    def ask_each() -> None:
        for approval, answered in iter(questions.get, None):
            if not answered.done():
                progress.stop()
                try:
                    if answer := _prompt(approval, answered):
                        backends.approvals(config.settings, config.store).answer(
                            approval.id, answer
                        )
                except ToolschedError as error:
                    complain(str(error))
                except EOFError:
                    err.print("\nAnswer with `toolsched approve` or `toolsched deny`.")
                    return
                finally:
                    progress.start()

    def hear(event: Event) -> None:
        if event.approval and (answered := details_of(event).answered):
            questions.put((event.approval, answered))

    asker = threading.Thread(target=ask_each, name="toolsched", daemon=True)
    asker.start()
    try:
        with listening(hear):
            yield
    finally:
        questions.put(None)
        asker.join()


def _prompt(approval: Approval, answered: Future[Answer]) -> Answer | None:
    import termios

    termios.tcflush(0, termios.TCIFLUSH)  # what was typed earlier is no answer to this
    err.print(f"\nMay this call run?\n{_indented(approval)}", soft_wrap=True)
    while (line := _line("Approve? y, or n and any reason: ", answered)) is not None:
        word, _, reason = line.strip().partition(" ")
        if line.strip().lower() in ("y", "yes"):
            return Answer(decision="approved", via="terminal", by=_user())
        if word.lower().rstrip(",.:") in ("n", "no"):
            return Answer(decision="denied", via="terminal", by=_user(), reason=reason.strip())
    err.print("\nThe call no longer waits here.")
    return None


def _line(prompt: str, answered: Future[Answer]) -> str | None:
    """Read a line from the terminal, or give `None` if the call stops waiting first."""
    err.print(prompt, end="")
    while not answered.done():
        if select.select([0], [], [], _GLANCE_SECONDS)[0]:
            if not (typed := os.read(0, 4096)):
                raise EOFError
            return typed.decode(sys.stdin.encoding, "replace")
    return None


def _indented(approval: Approval) -> str:
    return "\n".join(f"  {line}" for line in as_text(approval).split("\n"))
