"""No part of a secret stays in a text, however it is quoted or placed."""

import json

import pytest

from toolsched.values.masking import MASK, masked

QUOTINGS = [str, repr, json.dumps, lambda text: repr(text.encode())]


@pytest.mark.parametrize("secret", ["hunter2's", 'hunter2"', "hunter2\\é\n'"])
def test_a_secret_is_masked_in_a_quotation_of_a_quotation(secret):
    for inner in QUOTINGS:
        for outer in QUOTINGS:
            shown = masked(outer(inner(f'password="<{secret}>"')), [secret])
            assert f"<{MASK}>" in shown, shown


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("<hunter2-gatherer>", f"<{MASK}>"),
        ("<ababab>", f"<{MASK}>"),
        ("<hunter2 2-gatherer>", f"<{MASK} {MASK}>"),
    ],
)
def test_secrets_that_overlap_are_masked_as_one(text, shown):
    assert masked(text, ["hunter2", "2-gatherer", "abab", "unte"]) == shown
