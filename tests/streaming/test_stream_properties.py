"""However a stream is split or damaged, a call runs as the model wrote it, once, or not at all.

Most streams that split a call state it only once, so some damage turns one into a faultless
stream of another message. `faultless` finds those, and only they are excused.
"""

import copy
import json
import random
from itertools import pairwise

import pytest

from tests.support.providers import PROVIDERS, Responses
from tests.support.reading import streamed, whole

ROUNDS = 600
ARGUMENTS = [
    {},
    {"folder": "cache"},
    {"folder": "a b  c", "keep": 1100},
    {"folder": '}{"', "keep": {"folder": "x", "keep": {}}},
    {"keep": [1, 1, [2], "é\\"]},
]


def some_calls(rng, provider):
    """Without arguments, a call's text may be `{}` or nothing."""
    calls = []
    for number in range(rng.randint(1, 3)):
        arguments = rng.choice(ARGUMENTS)
        if not arguments and provider.has_pieces and rng.random() < 0.5:
            arguments = ""
        calls.append((f"c{number}", rng.choice(["purge", "move"]), arguments))
    return calls


def some_events(rng, provider, calls):
    def split(text):
        cuts = rng.sample(range(len(text)), min(len(text), rng.choice([0, 1, 3, 8, 99])))
        ends = [0, *sorted(cuts), len(text)]
        return [text[start:end] for start, end in pairwise(ends)]

    provider.split = split
    opening, *stages, end = provider.events(*calls)
    if not provider.has_pieces or rng.random() < 0.5:
        return [*opening, *(event for stage in stages for event in stage), *end]
    turns = [number for number, stage in enumerate(stages) for _ in stage]
    rng.shuffle(turns)
    return [*opening, *(stages[number].pop(0) for number in turns), *end]


def drop(rng, events, at):
    del events[at : at + rng.choice([1, 1, 1, 2, 5])]


def repeat(rng, events, at):
    events.insert(rng.choice([at, rng.randint(at, len(events))]), events[at])


def replay(rng, events, at):
    events[at:at] = events[:at]


def swap(rng, events, at):
    events[at : at + 2] = reversed(events[at : at + 2])


def relabel(rng, events, at):
    events[at] = event = copy.deepcopy(events[at])
    if "choices" in event:
        delta = event["choices"][0]["delta"].get("tool_calls", [{}])[0]
        key = rng.choice(["index", "index", "id"])
        delta[key] = rng.choice([None, 0, 1, 2, 7] if key == "index" else [None, "c0", "c1", "new"])
    elif block := block_event(event):
        block["contentBlockIndex"] = rng.choice([None, 0, 1, 2, 7])
    else:
        key = "index" if "index" in event else "output_index"
        event[key] = rng.choice([None, 0, 1, 2, 7])


def block_event(event):
    """The body of one of Bedrock's events that is about a block."""
    return next((event[key] for key in event if key.startswith("contentBlock")), None)


def steps(event):
    """What an event does: its index, the call that it opens, its piece."""
    if "choices" in event:
        for delta in event["choices"][0]["delta"].get("tool_calls", ()):
            name = delta["function"].get("name")
            yield delta["index"], name and (delta["id"], name), delta["function"]["arguments"]
    elif body := block_event(event):
        use = (body.get("start") or body.get("delta") or {}).get("toolUse", {})
        opened = (use["toolUseId"], use["name"]) if "start" in body else None
        yield body["contentBlockIndex"], opened, use.get("input", "")
    elif block := event.get("content_block") or event.get("step"):
        yield event["index"], (block["id"], block["name"]), ""
    elif "delta" in event and "usage" not in event:
        yield (
            event["index"],
            None,
            event["delta"].get("partial_json", event["delta"].get("arguments")),
        )


def faultless(events):
    """The calls, if every piece has its call and every call's pieces are JSON."""
    texts, at = {}, {}
    try:
        for index, opened, piece in (step for event in events for step in steps(event)):
            at[index] = opened or at.get(index)
            if piece or opened:
                texts[at[index]] = texts.get(at[index], "") + piece
        return [(*call, json.loads(text.strip() or "{}")) for call, text in texts.items()]
    except (TypeError, ValueError):
        return []


@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_stream_split_in_any_way_is_its_whole_message(kind):
    for seed in range(ROUNDS // 5):
        rng, provider = random.Random(seed), kind("")
        calls = some_calls(rng, provider)
        reading = streamed(some_events(rng, provider, calls))
        assert reading.runs == [(name, arguments or {}) for _, name, arguments in calls], seed
        assert reading.requests == whole(provider.response(*calls)).requests, seed
        assert reading.reply.fault is None, seed


@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_damaged_stream_runs_only_what_the_model_wrote_and_only_once(kind):
    most = 1 if kind.has_pieces and kind is not Responses else 4
    ran = refused = 0
    for seed in range(ROUNDS):
        rng, provider = random.Random(seed), kind("")
        calls = some_calls(rng, provider)
        events = some_events(rng, provider, calls)
        for _ in range(rng.randint(1, most)):
            if events:
                damage = rng.choice([drop, repeat, replay, swap, relabel, relabel])
                damage(rng, events, rng.randrange(len(events)))
        reading = streamed(events)

        written = [(name, arguments or {}) for _, name, arguments in calls]
        other = [call[1:] for call in faultless(events)] if most == 1 else []
        for run in reading.runs:
            assert reading.runs.count(run) <= max(written.count(run), other.count(run)), seed
        for at, early in enumerate(reading.early):
            if at in reading.standing:
                assert reading.requests[at] == early, seed
            elif not early.fault:  # it is answered with an error, or only its place has changed
                heirs = [each for each in reading.requests if each.call.id == early.call.id]
                assert early in heirs or any(each.fault for each in heirs), seed
        ran += len(reading.runs)
        refused += len(calls) - len(reading.runs)
    assert ran > refused > 0
