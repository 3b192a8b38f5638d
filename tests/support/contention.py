"""Four processes in one scope, with an operator at work, on whichever server `api` reads."""

import itertools
import time

from benchmarks.contention import Ledger, Player, audit, playing

_SIZES = (1, 5, 2, 3)


def check_four_processes(api, scope, folder, env):
    ledger = Ledger(folder / scope)
    ledger.folder.mkdir()
    players = [Player(str(ledger.folder), f"p{n}", 1, 18, 6, 0.03, one_run=True) for n in range(4)]
    name = f"tag:toolsched.{scope}.parallel"
    api.ask("POST", "/v2/concurrency_limits/", {"name": name, "limit": max(_SIZES)})
    with playing(players, env) as running:
        for size in itertools.cycle(_SIZES):
            if all(process.poll() is not None for process in running.values()):
                break
            api.ask("PATCH", f"/v2/concurrency_limits/{name}", {"limit": size})
            time.sleep(0.4)  # the operator's pace; nothing depends on it
        for player, process in running.items():
            assert process.returncode == 0, player.said()

    found = audit(ledger, players)
    assert found.faults == dict.fromkeys(
        ["overlaps", "calls lost", "writes repeated", "updates lost"], 0
    )
    assert ledger.count() == sum(each["exclusive"] for each in ledger.events("end")) > 0
    assert found.handoffs
    assert found.most_at_once <= max(_SIZES)
    assert api.held(scope) == (0, 0)
