"""An S3 client that rides out a passing fault and a slow link, and soon gives up on a dead one."""

from functools import partial
from typing import Any

from toolsched.spill.policy import SpillPolicy
from toolsched.spill.pulse import patience

_PASSING = (409, 500, 502, 503, 504)  # AWS gives 409 to one of two that create a file at once
_ATTEMPTS = 5


def connect(url: str, policy: SpillPolicy) -> tuple[Any, str]:
    """The file system, and the URL's path in it."""
    import fsspec

    config = {
        "signature_version": "s3v4",
        "connect_timeout": policy.timeout,
        "read_timeout": policy.timeout,
        "retries": {"max_attempts": 1},  # see `_pause_before_retry`
        "max_pool_connections": 256,  # a request that queues behind uploads would seem unanswered
    }
    options = {"use_listings_cache": False, **policy.storage_options}
    options["config_kwargs"] = config | options.get("config_kwargs", {})
    fs, path = fsspec.url_to_fs(url, **options)
    # fsspec shares a client among equal options, so the ids keep each hook from being added twice.
    events = fs.connect().meta.events
    events.register("needs-retry.s3", _pause_before_retry, "toolsched-retry")
    allow = partial(_allow_for_upload, policy.timeout)
    events.register("provide-client-params.s3", allow, "toolsched-upload")
    return fs, path


def _pause_before_retry(response: Any, attempts: int, **_: Any) -> float | None:
    """Retry only a server's errors. Each of botocore's modes also retries a closed port and a
    timeout, as s3fs does too, so a write that was given up would be sent for minutes more.
    """
    is_passing = response and response[0].status_code in _PASSING
    return 0.1 * 2.0**attempts if is_passing and attempts < _ATTEMPTS else None


def _allow_for_upload(timeout: float, params: Any, context: Any, **_: Any) -> None:
    """The wait for a reply starts once the body is in the socket's buffers, not once it is sent."""
    if isinstance(body := params.get("Body"), bytes):
        context["read_timeout"] = patience(timeout, len(body))
