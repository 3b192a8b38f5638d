"""What one scope may see of another's."""

import pytest

from tests.support.approvals import Till, message
from tests.support.batches import calls, statuses
from tests.support.programs import toolsched
from toolsched import ApprovalError, ConfigError, Scheduler, tool

rows = tool(lambda: "row\n" * 50_000, name="rows", read_only=True)


@pytest.mark.parametrize("batch_id", [None, "turn"])
def test_a_spill_opens_only_in_the_scope_that_made_it(local, batch_id):
    scheduler = Scheduler([rows], spill=local, code_mode=True)

    def read(locator, scope):
        return scheduler.execute(calls(("read_spill", {"locator": locator})), scope=scope)[0]

    with scheduler.open():
        acme, globex = (
            scheduler.execute(calls("rows"), scope=scope, batch_id=batch_id)[0].spill.locator
            for scope in ("acme", "globex")
        )
    assert statuses([read(acme, "acme"), read(globex, "globex")]) == ["ok", "ok"]
    missing = read(acme.replace("/0.result", "/1.result"), "acme").output
    unsealed = acme[:-20] + ".txt"
    for locator, scope in [(acme, "globex"), (acme, "Acme"), (acme, None), (unsealed, "globex")]:
        assert read(locator, scope).output == missing
    program = calls(("run_code", {"code": f"await read_spill({acme!r})"}))
    assert "no such spill" in scheduler.execute(program, scope="globex")[0].output


async def test_a_tool_that_is_not_offered_does_not_exist(local):
    wipe = tool(lambda: "wiped", name="wipe_all")
    scheduler = Scheduler(
        [rows, wipe],
        spill=local,
        code_mode=True,
        offer=lambda name, context: name != "wipe_all" or context["is_admin"],
    )
    admin, guest = {"is_admin": True}, {"is_admin": False}
    batch = calls("wipe_all", "wipe_al", ("run_code", {"code": "await wipe_all()"}))
    assert "wipe_all" in str(scheduler.definitions("anthropic", context=admin))
    assert statuses(await scheduler.aexecute(batch, context=admin)) == ["ok", "error", "ok"]

    for context in (guest, None):  # for which the rule raises
        assert "wipe" not in str(scheduler.definitions("openai-chat", context=context))
        async with scheduler.open(context=context) as run:
            results = await run.execute(batch)
            results += (await scheduler.arespond(message(("wipe_all", {})))).results
            results.append(await run.submit(batch[0]))
        assert statuses(results) == ["error"] * 5
        assert "wipe_all" not in results[1].output


def test_an_async_offer_is_refused():
    async def offer(name, context):
        return False

    with pytest.raises(ConfigError, match="offer takes a plain function"):
        Scheduler([rows], offer=offer)


def test_another_scopes_approval_is_unknown_and_the_approver_is_kept(local, scope, backend):
    till = Till(local, scope)
    till.resume(calls("refund"))
    scheduler = till.scheduler()
    (approval,) = scheduler.approvals(scope=scope)
    for _ in range(2):
        for other in (f"{scope}-other", None):
            assert approval not in scheduler.approvals(scope=other)
            with pytest.raises(ApprovalError, match="there is no approval"):
                scheduler.deny(approval.id, scope=other)
        if till.open():
            scheduler.approve(approval.id, by="staff-7", scope=scope)
    with scheduler.open() as run:
        scheduler.execute(calls("refund"), batch_id=till.batch_id)
    assert scheduler.replay(run.id).calls[0].approval["by"] == "staff-7"
    if backend.api:
        form = backend.api.flow_run(approval.url.rpartition("/")[2].partition("?")[0])
        assert form["state"]["message"] == "via python, by staff-7"


def test_the_commands_take_a_scope_and_a_name(local, scope):
    till, env = Till(local, scope), {"TOOLSCHED_SPILL__URL": local.url}
    till.resume(calls("refund"))
    id_ = till.open()[0].id
    assert toolsched("approve", id_, "--scope", "other", env=env).returncode == 2
    assert toolsched("deny", id_, "--scope", scope, "--by", "staff-7", env=env).returncode == 0
    with pytest.raises(ApprovalError, match="denied on the command line by staff-7"):
        till.scheduler().approve(id_)
