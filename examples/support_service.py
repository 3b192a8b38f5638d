"""A support service on two instances behind one address. It needs no API key.

    python examples/support_service.py           # kills an instance in the middle of a refund
    python examples/support_service.py --serve   # prints a page on which to watch a turn

A turn is a request, which may come again at any time and reach either instance.
"""

import asyncio
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.responses import FileResponse, JSONResponse, StreamingResponse
from starlette.routing import Route

from toolsched import (
    ApprovalError,
    IdempotencyKey,
    Pending,
    Progress,
    Scheduler,
    ToolContext,
    tool,
)

TABLES = """
    create table if not exists messages (turn primary key, message);
    create table if not exists payments (key primary key, customer, what, euros, pid);
"""
HAS_BILLING = {"acme"}  # the tenants who have paid for it


def sql(statement, *values, folder="."):
    """Stands for your database, and for a payment provider that takes each key once."""
    with closing(sqlite3.connect(Path(folder, "shop.db"), timeout=30)) as database, database:
        database.executescript(TABLES)
        return database.execute(statement, values).fetchall()


def pay(key, customer, what, euros):
    row = key, customer, what, euros, os.getpid()
    sql("insert or ignore into payments values (?, ?, ?, ?, ?)", *row)


def model(turn, **calls):
    """Stands for a model, which words a turn anew each time. Only its first message may count."""
    blocks = [
        {"type": "tool_use", "id": uuid.uuid4().hex[:8], "name": name, "input": arguments}
        for name, arguments in calls.items()
    ]
    sql("insert or ignore into messages values (?, ?)", turn, json.dumps(blocks))
    ((kept,),) = sql("select message from messages where turn = ?", turn)
    return {"role": "assistant", "content": json.loads(kept)}


@tool(read_only=True)
def look_up(order: str, customer: ToolContext[str]) -> dict:
    """What a customer paid for an order."""
    return {"customer": customer, "order": order, "paid": 80}


@tool(repeatable=True)  # safe to run again, since the provider gets the same key
def refund(euros: int, customer: ToolContext[str], key: IdempotencyKey, progress: Progress) -> str:
    """Pay an amount back."""
    pay(key, customer, "refund", euros)
    progress(1, 2, "waiting for the bank")
    time.sleep(2)
    return f"Refunded {euros} euros."


@tool(needs_approval="A voucher needs a member of staff.")
def grant_voucher(euros: int, customer: ToolContext[str], key: IdempotencyKey) -> str:
    """Make up for the trouble."""
    pay(key, customer, "voucher", euros)
    return f"Granted a voucher of {euros} euros."


@tool(repeatable=True)
def ask_billing(request: str, customer: ToolContext[str], key: IdempotencyKey) -> str:
    """Hand a request to the billing agent."""
    message = model(key, grant_voucher={"euros": 10})
    reply = billing.respond(message, batch_id=key, context=customer)
    if reply.pending:
        raise Pending(reply)
    return reply.results[0].output


def is_offered(name, customer):
    return name != "ask_billing" or customer.partition(":")[0] in HAS_BILLING


billing = Scheduler([grant_voucher], approval_wait=0)  # a request does not wait for a person
support = Scheduler([look_up, refund, ask_billing], offer=is_offered)
running = set()


def customer_of(request):
    """A real service takes this from whoever has signed in."""
    return "{tenant}:{customer}".format(**request.path_params)


async def follow_turn(request):
    """A turn's events. The same request again gives the same results, and repeats no write."""
    customer, turn = customer_of(request), str(request.path_params["turn"])
    wanted = {
        "look_up": {"order": "A-17"},
        "refund": {"euros": 80},
        "ask_billing": {"request": "Apologise for the delay."},
    }
    tools = support.definitions("anthropic", context=customer)
    calls = {each["name"]: wanted[each["name"]] for each in tools if each["name"] in wanted}
    message = await asyncio.to_thread(model, f"{customer}/{turn}", **calls)
    unsent = asyncio.Queue()

    async def take_turn():
        options = {"scope": customer, "context": customer, "batch_id": turn}
        async for event in support.stream(message, name=f"support for {customer}", **options):
            unsent.put_nowait(f"data: {event.model_dump_json()}\n\n")

    async def send():
        while line := await unsent.get():
            yield line
        task.result()

    # In a task of its own, or a customer who leaves the page would cancel the turn.
    running.add(task := asyncio.create_task(take_turn()))
    task.add_done_callback(running.discard)
    task.add_done_callback(lambda _: unsent.put_nowait(None))
    return StreamingResponse(send(), media_type="text/event-stream")


async def approve(request):
    """For staff alone: a real service takes the name from whoever has signed in."""
    id_, by = request.path_params["id"], request.query_params["by"]
    try:
        await asyncio.to_thread(support.approve, id_, by=by, scope=customer_of(request))
    except ApprovalError as error:
        return JSONResponse(str(error), 409)
    return JSONResponse("approved")


@asynccontextmanager
async def lifespan(app):
    with support, billing:
        yield


app = Starlette(
    routes=[
        Route("/{tenant}/{customer:int}/", FileResponse(Path(__file__).with_suffix(".html"))),
        Route("/{tenant}/{customer:int}/turns/{turn:uuid}", follow_turn),
        Route("/{tenant}/{customer:int}/approvals/{id}", approve, methods=["POST"]),
    ],
    lifespan=lifespan,
)


@contextmanager
def two_instances(folder):
    """Their address. They share a socket, and the system stands for a load balancer."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, Path(__file__).absolute(), str(listener.fileno())]
        instances = [
            subprocess.Popen(command, cwd=folder, pass_fds=[listener.fileno()]) for _ in "ab"
        ]
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        yield address
    finally:
        for instance in instances:
            instance.terminate()
            instance.wait()


def story(client, folder):
    turn = f"turns/{uuid.uuid4()}"

    def events():
        with client.stream("GET", turn) as response:
            yield from (json.loads(line[6:]) for line in response.iter_lines() if line)

    with suppress(httpx.TransportError):
        for event in events():
            if event["kind"] == "progress":
                ((pid,),) = sql("select pid from payments", folder=folder)
                os.kill(pid, signal.SIGKILL)
                print("An instance was killed while", event["message"])
    *_, last = events()
    (approval,) = last["reply"]["pending"]
    print("The other one asks about", approval["tool"], approval["arguments"])
    for by in ("staff-1", "staff-2"):
        print(f"{by}:", client.post(f"approvals/{approval['id']}", params={"by": by}).json())
    for _ in range(2):
        *_, last = events()
        print("Answer:", *(result["output"] for result in last["reply"]["results"][1:]))
    print("Paid:", sql("select what, euros from payments order by what", folder=folder))


def main(serve):
    with tempfile.TemporaryDirectory() as folder, two_instances(folder) as address:
        page = f"{address}/acme/{os.getpid()}/"
        if serve:
            print(f"Open {page} and press Enter here when you are done.", flush=True)
            sys.stdin.readline()
        else:
            with httpx.Client(base_url=page, timeout=120, trust_env=False) as client:
                story(client, folder)


if __name__ == "__main__":
    if sys.argv[-1].isdigit():
        listener = socket.socket(fileno=int(sys.argv[-1]))
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
    else:
        main(serve="--serve" in sys.argv)
