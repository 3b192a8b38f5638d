"""Crossing between threads, event loops, forks and signals."""

from toolsched.threads.abandoned import AbandonedWork
from toolsched.threads.forks import PerProcess, after_fork, clear_after_fork, never_finalize
from toolsched.threads.futures import (
    ShieldedTask,
    call_on_loop,
    call_soon,
    done_future,
    is_async,
    new_future,
    run_in_thread,
    run_shielded,
    set_done,
    shielded,
    single_flight,
    start_thread,
    task_canceller,
    wait_done,
    wait_shielded,
)
from toolsched.threads.loops import (
    SharedLoop,
    block_on,
    new_loop,
    run_in_background,
    stop_idle_threads,
    supervised,
)
from toolsched.threads.signals import on_sigterm
from toolsched.threads.workers import start_on_worker

__all__ = [
    "AbandonedWork",
    "PerProcess",
    "SharedLoop",
    "ShieldedTask",
    "after_fork",
    "block_on",
    "call_on_loop",
    "call_soon",
    "clear_after_fork",
    "done_future",
    "is_async",
    "never_finalize",
    "new_future",
    "new_loop",
    "on_sigterm",
    "run_in_background",
    "run_in_thread",
    "run_shielded",
    "set_done",
    "shielded",
    "single_flight",
    "start_on_worker",
    "start_thread",
    "stop_idle_threads",
    "supervised",
    "task_canceller",
    "wait_done",
    "wait_shielded",
]
