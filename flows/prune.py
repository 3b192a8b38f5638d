"""Removes old spills, turns' records and run logs."""

from toolsched.deploy import prune

__all__ = ["prune"]
