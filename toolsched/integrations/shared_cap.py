"""`max_batch_bytes` for a message whose results are handed back one by one."""

import threading
from concurrent.futures import Future

from toolsched.core.calls import Result
from toolsched.runtime.batch import Setup, SubmittedCall
from toolsched.threads import start_thread, wait_done


class SharedCap:
    """Divides the cap among a message's results as they come. Any thread may use it."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._lock = threading.Lock()
        self._unfitted: list[SubmittedCall] = []
        self._fitted: dict[SubmittedCall, tuple[Future[list[Result]], int]] = {}
        self._share_left = 1.0

    def add(self, call: SubmittedCall) -> None:
        with self._lock:
            self._unfitted.append(call)

    async def fitted(self, call: SubmittedCall, to_come: int) -> Result:
        """The call's result, cut to fit the cap while leaving a share for `to_come` more calls.

        The first call to ask fits all the results that there are.
        """
        with self._lock:
            if call not in self._fitted:
                ended = (each for each in self._unfitted if each.done())
                group = {each: (each.result(), each.outcome) for each in ended if each.outcome}
                self._unfitted = [each for each in self._unfitted if each not in group]
                share = self._share_left * len(group) / (len(group) + to_come)
                self._share_left -= share
                setup = self._setup
                work = start_thread(setup.writer.fit, setup.spiller, [*group.values()], share)
                self._fitted |= {each: (work, at) for at, each in enumerate(group)}
            work, at = self._fitted.pop(call)
        await wait_done(work)
        return work.result()[at]
