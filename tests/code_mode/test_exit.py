from tests.support.release import run_script

# Holds each of the sandbox's threads in Python for a while after it has woken the loop, as a busy
# machine does. The first handler to be registered is the last to run.
SCRIPT = """
import asyncio, atexit, threading, time

inside, woken = set(), []
atexit.register(lambda: print(bool(woken), len(inside)))
wake = asyncio.SelectorEventLoop._write_to_self

def wake_and_linger(loop):
    if (me := threading.get_ident()) in [each.ident for each in threading.enumerate()]:
        return wake(loop)
    inside.add(me)
    woken.append(me)
    wake(loop)
    time.sleep(0.2)
    inside.remove(me)

asyncio.SelectorEventLoop._write_to_self = wake_and_linger

from toolsched import Call, Scheduler

call = Call(id="p", name="run_code", arguments={"code": "1 + 1"})
assert asyncio.run(Scheduler([], code_mode=True).aexecute([call]))[0].value == 2
"""


def test_no_thread_of_the_sandbox_is_in_python_when_the_process_ends(tmp_path):
    assert run_script(SCRIPT, tmp_path) == "True 0\n"
