"""`SpillPolicy`: when a result spills, and where to."""

import os
import re
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from toolsched.spill import locators
from toolsched.spill.preview import notice_size


class SpillPolicy(BaseModel):
    """Text over a cap is saved whole in the store, and replaced by a preview and a locator.

    Attributes:
        url: Any fsspec location or local folder. By default, `spills` in the toolsched home.
        max_inline_bytes: The cap on one result, in UTF-8 bytes. `None` turns spill off.
        max_batch_bytes: A cap on all the outputs of one batch together.
        storage_options: Passed to the fsspec file system.
        timeout: Seconds that the store may go without progress.
        viewer_url: Where browsers reach a `toolsched spill serve` for this store.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    url: str | None = None
    max_inline_bytes: int | None = 50_000
    max_batch_bytes: int | None = None
    storage_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    timeout: float = Field(default=10, gt=0)
    viewer_url: str | None = Field(default=None, pattern=r"^https?://[^\s<>()]+$")

    @field_validator("url", mode="before")
    @classmethod
    def _as_root(cls, url: Any) -> Any:
        url = os.fspath(url) if isinstance(url, os.PathLike) else url
        if not url or not isinstance(url, str):
            return url
        if re.match(r"\w{2,}:(?!//|:)", url):  # it would quietly become a local folder
            raise ValueError("a URL has two slashes after its protocol, as in s3://bucket/prefix")
        return locators.as_root(url)

    @field_validator("url")
    @classmethod
    def _holds_no_password(cls, url: str | None) -> str | None:
        if url and re.search(r"://[^/@]*:[^/@]*@", url):
            raise ValueError(
                "a password here would be in every locator, which the model reads; "
                "put it in storage_options"
            )
        return url

    @model_validator(mode="after")
    def _caps_hold_a_notice(self) -> Self:
        check_cap("max_inline_bytes", self.max_inline_bytes, self.url)
        check_cap("max_batch_bytes", self.max_batch_bytes, self.url)
        return self


def smallest_cap(root: str | None) -> int:
    return notice_size(locators.longest(root or ""))


def check_cap(name: str, cap: int | None, root: str | None) -> None:
    if cap is not None and cap < (smallest := smallest_cap(root)):
        raise ValueError(
            f"{name} is {cap}, too small for the notice that locates a spill; "
            f"use {smallest} or more"
        )
