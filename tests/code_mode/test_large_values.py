"""The program gets whole values, the model its answer, and the log bounded copies."""

import asyncio
import threading

from tests.support.batches import happens
from tests.support.stores import Valve
from toolsched import SpillPolicy, tool

CAP = 50_000


@tool(read_only=True)
def read(number: int, size: int) -> str:
    return str(number).ljust(size, "x")


def test_a_5_mb_value_reaches_the_program_whole_and_the_log_as_a_preview(coding, program, tmp_path):
    scheduler = coding(read, spill=SpillPolicy(url=tmp_path))
    with scheduler.open() as run:
        (result,) = scheduler.execute(program("len(await read(7, 5_000_000))"))
    _, logged = scheduler.replay(run.id).calls
    assert result.output == "5000000"
    assert logged.content.startswith("7xxx")
    assert logged.spill.locator in logged.content
    assert ".dispatch." in logged.spill.locator


def test_a_hundred_megabytes_cost_the_model_a_count_and_replay_whole(
    coding, program, tmp_path, home
):
    scheduler = coding(read, spill=SpillPolicy(url=tmp_path))
    code = (
        "texts = await asyncio.gather(*[read(n, 10**6) for n in range(100)])\nsum(map(len, texts))"
    )
    with scheduler.open() as run:
        (result,) = scheduler.execute(program(code))
    _, *logged = scheduler.replay(run.id).calls
    assert (result.output, len(logged)) == ("100000000", 100)
    assert (home / "runs" / f"{run.id}.jsonl").stat().st_size < 100 * (CAP + 2000)
    for number, call in enumerate(logged):
        assert len(call.content) <= CAP
        assert call.full_content() == read(number, 10**6)


async def test_a_blocked_store_delays_a_program_only_once_too_many_records_are_pending(
    coding, program
):
    valve, vetted, last_is_next = Valve(max_inline_bytes=2000), [], threading.Event()
    started = []

    def before_call(call):
        vetted.append(call.name)
        if vetted.count("fetch") == 4:
            last_is_next.set()

    def fetch(number: int):
        started.append(number)
        return read(number, 5000)

    scheduler = coding(fetch, spill=valve.policy, max_concurrency=2, before_call=before_call)
    batch = program("[len(await fetch(n)) for n in range(4)]")
    running = asyncio.create_task(scheduler.aexecute(batch))
    await happens(last_is_next)  # so the program has had three values, with nothing stored
    await asyncio.wait([running], timeout=0.3)
    assert started == [0, 1, 2]
    valve.is_open.set()
    assert (await running)[0].value == [5000] * 4
