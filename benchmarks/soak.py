"""Sends many turns twice to several processes, kills some with SIGKILL, and audits what ran."""

import cyclopts

from benchmarks.fleet import soak


def main(
    *,
    fleet: bool = False,
    inprocess: bool = False,
    calls: int | None = None,
    scopes: int = 8,
    processes: int = 4,
    kills: int | None = None,
    seed: int = 1,
) -> int:
    """Report what was lost, repeated or untrue. Exits with 1 unless nothing was.

    By default the processes share a machine, the local server and a folder as their store.

    Args:
        fleet: Each process is a machine, with Prefect on PostgreSQL and S3 as the store.
        inprocess: No server.
        calls: In all. By default 10,000, or 200,000 in process.
        scopes: Each has two conversations.
        processes: At least 3. Each has a home of its own.
        kills: By default one in 1,000 calls.
        seed: Decides the turns, and after how many calls each kill comes.
    """
    if fleet and inprocess:
        raise SystemExit("give --fleet or --inprocess, not both")
    if processes < 3:
        raise SystemExit("--processes must be at least 3, so that two outlive a kill")
    calls = calls or (200_000 if inprocess else 10_000)
    kills = calls // 1000 if kills is None else kills
    size = {"calls": calls, "scopes": scopes, "processes": processes, "kills": kills}
    setup = "fleet" if fleet else "inprocess" if inprocess else "local"
    return int(soak(setup, seed=seed, **size) > 0)


if __name__ == "__main__":
    cyclopts.run(main)
