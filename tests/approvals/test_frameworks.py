from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.agents import FRAMEWORKS, answers
from tests.support.waiting import eventually


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_framework_waits_for_the_answer_and_keeps_the_order(till, inprocess, framework):
    scheduler = till.scheduler()
    turn = [("refund", {"amount": 1}), ("refund", {"amount": 2}), ("note", {})]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(FRAMEWORKS[framework], scheduler, [turn], [], None, None)
        scheduler.deny(eventually(till.open)[0].id, "Too little.")
        scheduler.approve(eventually(till.open)[0].id)
        _, history = running.result()
    assert till.ran == [2]  # the note was written for a refund that was denied
    assert "a person denied the call: Too little." in str(answers(history))
