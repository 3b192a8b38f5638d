import asyncio
import threading

from tests.support.batches import PATIENCE, calls, statuses, values
from toolsched import Progress, Scheduler, tool


class Audience:
    def __init__(self):
        self.heard = []

    def on_start(self, call):
        self.heard.append((call.id, call.name, call.arguments))

    async def on_progress(self, call, done, total, message):
        await asyncio.sleep(0)
        self.heard.append((call.id, done, total, message))

    def scheduler(self, *tools, **options):
        return Scheduler(tools, on_start=self.on_start, on_progress=self.on_progress, **options)


@tool
def copy(files: int, progress: Progress):
    progress(1)
    progress(files, files, "copied")


async def test_calls_submitted_calls_and_sub_calls_tell_of_their_start_and_progress():
    audience = Audience()
    assert list(copy.parameters["properties"]) == ["files"]
    code = "await copy(files=2)"
    async with audience.scheduler(copy, code_mode=True).open() as run:
        await run.execute(calls(("copy", {"files": "2"}), ("copy", {"files": "bad"})))
        await run.submit(*calls(("copy", {"files": 2})))
        await run.execute(calls(("run_code", {"code": code})))

    def story(id_):
        return [(id_, "copy", {"files": 2}), (id_, 1, None, ""), (id_, 2, 2, "copied")]

    assert audience.heard == [*story("0") * 2, ("0", "run_code", {"code": code}), *story("0.1")]


def test_a_hook_that_raises_or_is_missing_fails_no_call():
    def fail(*_):
        raise ValueError

    batch = calls(("copy", {"files": 1}))
    values(Scheduler([copy], on_start=fail, on_progress=fail).execute(batch))
    values(Scheduler([copy]).execute(batch))


def test_a_thread_that_was_given_up_on_is_no_longer_heard():
    audience, go_on, has_told = Audience(), threading.Event(), threading.Event()

    @tool(read_only=True, timeout=0.01)
    def slow(progress: "Progress | None" = None):
        go_on.wait(PATIENCE)
        progress(1)
        has_told.set()

    @tool(read_only=True)
    def later():
        go_on.set()
        has_told.wait(PATIENCE)

    results = audience.scheduler(slow, later, max_concurrency=1).execute(calls("slow", "later"))
    assert statuses(results) == ["error", "ok"]
    assert audience.heard == [("0", "slow", {}), ("1", "later", {})]
