"""`max_batch_bytes`: shares one cap among the outputs of a batch."""

from collections.abc import Sequence

from toolsched.core.calls import Result
from toolsched.spill.policy import smallest_cap
from toolsched.spill.spiller import Bounded, Spiller
from toolsched.values.text import utf8

_SEE_FIRST = "[see the first result]"


def fit(
    results: Sequence[Result], texts: Sequence[str], spiller: Spiller, part: float = 1
) -> list[Result]:
    """Shrink the longest outputs to fit that `part` of the cap. `texts` are the whole ones."""
    cap = spiller.store.policy.max_batch_bytes
    budget = cap and max(int(cap * part), smallest_cap(spiller.store.root))
    sizes = [len(utf8(result.output)) for result in results]
    if budget is None or sum(sizes) <= budget:
        return list(results)
    share = _fair_share(sizes, budget)
    if share < smallest_cap(spiller.store.root):
        return _as_one_spill(results, budget, spiller)
    return [
        result if size <= share else _with(result, spiller.bound(text, share, result.id, "result"))
        for result, text, size in zip(results, texts, sizes, strict=True)
    ]


def _fair_share(sizes: list[int], budget: int) -> int:
    """The largest cap under which the sizes fit the budget."""
    for left, size in zip(range(len(sizes), 0, -1), sorted(sizes), strict=True):
        if size * left > budget:
            return budget // left
        budget -= size
    raise AssertionError("the sizes fit without a cap")


def _as_one_spill(results: Sequence[Result], budget: int, spiller: Spiller) -> list[Result]:
    """There is no room for a notice each, so the first result previews all of them."""
    joined = "\n\n".join(f"## {each.id} ({each.status})\n{each.output}" for each in results)
    for note in (_SEE_FIRST, "...", ""):  # an empty one reads as a call that gave no output
        if (room := budget - len(note) * (len(results) - 1)) >= smallest_cap(spiller.store.root):
            break
    whole = spiller.bound(joined, room, "batch", "result")
    if not whole.saved:
        return list(results)
    rest = [
        each if len(utf8(each.output)) <= len(note) else _with(each, Bounded(note, whole.saved))
        for each in results[1:]
    ]
    return [_with(results[0], whole), *rest]


def _with(result: Result, bounded: Bounded) -> Result:
    if not bounded.saved:
        return result
    error = result.error and (bounded.text or _SEE_FIRST)
    return result.model_copy(
        update={"output": bounded.text, "error": error, "spill": bounded.spill}
    )
