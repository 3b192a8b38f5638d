from dataclasses import replace

from benchmarks.contention import Ledger, Player, audit, playing


def test_processes_of_a_release_and_of_today_exclude_each_other(api, releases, scope, tmp_path):
    release = releases["0.1.0"]
    ledger = Ledger(tmp_path / scope)
    ledger.folder.mkdir()
    new = Player(str(ledger.folder), "new", 1, 48, 6, 0.03, one_run=True)
    players = [new, replace(new, name="old", source=str(release))]
    with playing(players) as running:
        for player, process in running.items():
            assert process.wait() == 0, player.said()

    found = audit(ledger, players)
    assert found.faults.total() == 0 and found.handoffs
    assert api.held(scope) == (0, 0)
    versions = {each["who"]: each["source"] for each in ledger.events("ready")}
    assert versions["old"].startswith(str(release)) and versions["new"] != versions["old"]
