"""A secret is masked inside any longer text that Python or JSON has quoted."""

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
