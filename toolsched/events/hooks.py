"""A scheduler's hooks, each as a listener of one kind of event."""

from collections.abc import Callable

from toolsched.core.calls import Call, Result
from toolsched.events.event import Event
from toolsched.events.listeners import Listener

OnStart = Callable[[Call], object]
OnProgress = Callable[[Call, float, float | None, str], object]
OnResult = Callable[[Result], object]


def as_listeners(
    start: OnStart | None, progress: OnProgress | None, result: OnResult | None
) -> tuple[Listener, ...]:
    def on_start(event: Event) -> object:
        return start(event.call) if start and event.call and event.kind == "start" else None

    def on_progress(event: Event) -> object:
        if progress and event.call and event.done is not None:
            return progress(event.call, event.done, event.total, event.message or "")
        return None

    def on_result(event: Event) -> object:
        return result(event.result) if result and event.result and not event.parent_id else None

    hooks = [(start, on_start), (progress, on_progress), (result, on_result)]
    return tuple(listener for hook, listener in hooks if hook)
