"""Holds what the fleet's callers were told against what its tools did.

A call's key is `<scope>/<turn>/<position>`. The audit reads the ledger once, in order.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

FAULTS = (
    "calls lost",
    "writes repeated",
    "overlaps",
    "calls out of order",
    "false interrupted",
    "approvals spent twice",
    "writes without approval",
    "writes after a doubtful one",
    "answers that both stood",
    "deliveries that disagree",
    "requests that raised",
)


@dataclass
class CallHistory:
    """What is known of one call."""

    tool: str
    begun_by: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    answers: list[bool] = field(default_factory=list)  # those that stood; `True` is a yes
    was_offered_a_yes: bool = False
    questions: set[str] = field(default_factory=set)
    told: list[str] | None = None  # its status and output, as a caller first got them
    refusal: list[str] | None = None


class FleetAudit:
    """`faults` lists what must never happen, and `counts` is for information.

    Args:
        has_leases: Whether a scope excludes across processes. A turn always does.
    """

    def __init__(self, events, *, has_leases):
        self.faults = {name: [] for name in FAULTS}
        self.counts = Counter()
        self._has_leases = has_leases
        self._turns = {}
        self._sent_to = defaultdict(set)
        self._running = defaultdict(dict)  # by scope: the process of each key
        self._dead = set()
        for each in events:
            getattr(self, f"_on_{each.pop('event')}")(**each)
        for turn in self._turns:
            self._judge(turn)

    def _on_planned(self, turn, tools, **_):
        self._turns[turn] = [CallHistory(tool) for tool in tools]

    def _on_sent(self, who, turn, **_):
        self._sent_to[turn].add(who)
        self.counts["deliveries"] += 1

    def _on_killed(self, who, **_):
        self._dead.add(who)
        self.counts["kills"] += 1

    def _on_raised(self, error, **_):
        self.faults["requests that raised"].append(error)

    def _on_offered(self, key, id, is_yes, **_):
        self._call(key).questions.add(id)
        self._call(key).was_offered_a_yes |= is_yes

    def _on_stood(self, key, is_yes, **_):
        self._call(key).answers.append(is_yes)

    def _on_begin(self, who, key, **_):
        call, (turn, _, position) = self._call(key), key.rpartition("/")
        running = self._running[key.partition("/")[0]]
        for other, process in running.items():
            is_shared = self._has_leases or process == who or other.startswith(f"{turn}/")
            is_conflict = {call.tool, self._call(other).tool} != {"look"}
            self._check("overlaps", key, is_shared and is_conflict and process not in self._dead)
        later = self._turns[turn][int(position) + 1 :]
        overtook = any(e.begun_by and {call.tool, e.tool} != {"look"} for e in later)
        self._check("calls out of order", key, overtook)
        is_unapproved = call.tool == "refund" and not call.was_offered_a_yes
        self._check("writes without approval", key, is_unapproved)
        running[key] = who
        call.begun_by.append(who)

    def _on_end(self, key, output, **_):
        self._running[key.partition("/")[0]].pop(key, None)
        self._call(key).outputs.append(output)

    def _on_replied(self, turn, results, **_):
        for position, (call, told) in enumerate(zip(self._turns[turn], results, strict=True)):
            key = f"{turn}/{position}"
            if told[0] == "interrupted":
                # A process may also die between storing a write's start and beginning it.
                suspects = call.begun_by or self._sent_to[turn]
                self._check("false interrupted", key, self._dead.isdisjoint(suspects))
            if _is_refusal(told) and not call.begun_by:  # a later delivery may yet run it
                call.refusal = told
            elif told[0] != "pending":
                call.told = call.told or told
                self._check("deliveries that disagree", key, call.told != told)

    def _judge(self, turn):
        is_in_doubt = False
        for position, call in enumerate(self._turns[turn]):
            key, runs = f"{turn}/{position}", len(call.begun_by)
            if call.refusal and not (call.told or runs):
                self.counts["skipped as the server did not answer"] += 1
                continue
            status, output = call.told or ["unanswered", ""]
            self.counts[status] += 1
            self.counts["approvals"] += len(call.questions)
            # Whose answer stood is unknown if the process that took it was killed.
            is_denied = call.questions and "a person denied the call" in output
            is_held_back = is_in_doubt and call.tool == "write"
            is_true = {
                "ok": output in call.outputs,
                "interrupted": call.tool != "look",
                "skipped": not runs and (is_held_back or (is_denied and True not in call.answers)),
            }
            self._check("calls lost", f"{key}: {status}: {output}", not is_true.get(status))
            self._check("writes repeated", key, call.tool != "look" and runs > 1)
            self._check("approvals spent twice", key, 0 < len(call.questions) < runs)
            self._check("writes without approval", key, runs and False in call.answers)
            self._check("writes after a doubtful one", key, runs and is_held_back)
            self._check("answers that both stood", key, len(call.answers) > 1)
            is_in_doubt |= bool(is_denied) or status == "interrupted"

    def _call(self, key):
        turn, _, position = key.rpartition("/")
        return self._turns[turn][int(position)]

    def _check(self, fault, key, has_happened):
        if has_happened:
            self.faults[fault].append(key)


def _is_refusal(told):
    """On an overloaded machine the server times out, and a call that needs a lease is skipped."""
    return told[0] == "skipped" and "is unreachable" in told[1]
