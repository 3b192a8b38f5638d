"""A secret that a program holds for a tool stays out of the log."""

import pytest
from pydantic import SecretStr

MASK = "**********"


def sign_in(user: str, key: SecretStr):
    return len(key.get_secret_value())


@pytest.fixture
def logged(coding, program, home):
    """Runs a program. Gives its result, its source as it was logged, and the whole log."""

    def logged(code):
        scheduler = coding(sign_in)
        with scheduler.open() as run:
            (result,) = scheduler.execute(program(code))
        source = scheduler.replay(run.id).calls[0].arguments["code"]
        return result, source, (home / "runs" / f"{run.id}.jsonl").read_text()

    return logged


@pytest.mark.parametrize(
    "code",
    ["await sign_in('guest', 'hunter2')", "return await sign_in(key='hunter2', user='guest')"],
)
def test_a_secret_that_is_written_in_its_call_is_masked_alone(logged, code):
    result, source, _ = logged(code)
    assert (result.value, source) == (7, code.replace("hunter2", MASK))


@pytest.mark.parametrize(
    "code",
    [
        "k = 'hunter2'\nawait sign_in('guest', k)",
        "async def go(k): return await sign_in('é', k)\nawait go('hunter\\x32')",
        "f = sign_in\nawait f('é', 'hunter' '2')",
        "await sign_in(**{'user': 'guest', 'key': 'hunter2'})",
        "await sign_in(*['guest'], f'hunter{2}')",
        "await sign_in('guest', kye='''hunter2\r\nhunter3''') + 1 / 0",
        "print('hunter2', await sign_in('guest', 'hunter2')); 1 / 0",
        "await sign_in('guest', 'hunter2'",
    ],
)
def test_a_secret_stays_out_of_the_log_however_it_gets_to_its_call(logged, code):
    assert "hunter" not in logged(code)[2]


def test_a_program_that_passes_no_secret_is_logged_as_it_is(logged):
    assert logged("'hunter2'.upper()")[1] == "'hunter2'.upper()"
