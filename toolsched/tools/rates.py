"""Reads a rate, such as "5/s"."""

import re

_RATE = re.compile(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*/\s*(s|min|h)\s*", re.IGNORECASE)
_SECONDS = {"s": 1, "min": 60, "h": 3600}


def per_second(rate: object) -> float:
    """Raises `ValueError`, with advice, for what is no rate."""
    found = _RATE.fullmatch(rate) if isinstance(rate, str) else None
    if not found or not float(found[1]):
        raise ValueError(
            f"rate must be a number above 0 and a unit, as in '5/s', '100/min' or '1000/h', "
            f"not {rate!r:.40}"
        )
    return float(found[1]) / _SECONDS[found[2].casefold()]
