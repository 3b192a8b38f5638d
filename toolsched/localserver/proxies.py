"""Keeps requests to the local server, and the token in them, away from HTTP proxies."""

import os
from urllib.parse import urlsplit
from urllib.request import getproxies_environment


def bypass(url: str) -> None:
    """Add this host and port to `NO_PROXY`, for this process and those that it starts.

    Prefect's own clients and websockets have no other setting for it.
    """
    proxies, address = getproxies_environment(), urlsplit(url).netloc
    exempt = proxies.pop("no", "")
    if proxies and exempt != "*" and address not in exempt.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{exempt},{address}".lstrip(",")
