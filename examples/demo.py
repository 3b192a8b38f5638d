"""A model asks for ten edits of one file at once. A plain agent loop loses nine; toolsched none."""

import asyncio
import tempfile
from contextlib import chdir
from pathlib import Path

from toolsched import Scheduler, paths, tool

TODO = "".join(f"[ ] step {n}\n" for n in range(10))


@tool(read_only=True, reads=paths("path"))
async def grep(text: str, path: str) -> str:
    """Find the lines of a file that hold a text."""
    return "".join(line for line in Path(path).read_text().splitlines(True) if text in line)


@tool(writes=paths("path"))
async def edit(path: str, old: str, new: str) -> str:
    """Replace a text in a file."""
    edited = Path(path).read_text().replace(old, new)
    await asyncio.sleep(0.05)  # as for a formatter, or a remote disk
    Path(path).write_text(edited)
    return f"Edited {path}."


CALLS = [
    ("grep", {"text": "passed", "path": "tests.log"}),  # finds 2 MB
    *(
        ("edit", {"path": "todo", "old": f"[ ] step {n}", "new": f"[x] step {n}"})
        for n in range(10)
    ),
    ("grep", {"text": "[ ]", "path": "todo"}),
]
MESSAGE = {
    "role": "assistant",
    "content": [
        {"type": "tool_use", "id": f"toolu_{n:02}", "name": name, "input": arguments}
        for n, (name, arguments) in enumerate(CALLS, 1)
    ],
}


async def plain_loop() -> list[str]:
    tools = {"grep": grep, "edit": edit}
    return await asyncio.gather(*(tools[c["name"]](**c["input"]) for c in MESSAGE["content"]))


def show(title: str, outputs: list[str]) -> None:
    todo = Path("todo").read_text()
    print(f"\n{title}\n  {' '.join(line[:3] for line in todo.splitlines())}")
    print(f"  {outputs.count('Edited todo.')} edits reported, {todo.count('[ ]')} lost")
    print(f"  {len(''.join(outputs)) / 1000:,.0f} KB of results for the model")


async def main() -> None:
    print("One message: search a large log, tick off ten steps in one file, and check the file.")
    Path("tests.log").write_text("".join(f"test_{n:07} passed\n" for n in range(100_000)))

    Path("todo").write_text(TODO)
    show("A plain agent loop, with asyncio.gather:", await plain_loop())

    Path("todo").write_text(TODO)
    print("\nFinding a Prefect server. A local one takes about 20 s to start the first time.")
    with Scheduler([grep, edit]) as scheduler:
        async with scheduler.open(name="demo") as run:
            reply = await run.respond(MESSAGE)
    show("The same message through toolsched:", [result.output for result in reply.results])
    print(f"\nThe run, with its graph and the whole of the large result:\n{run.url}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        asyncio.run(main())
