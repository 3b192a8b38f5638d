"""For a Prefect user's own flows: calls as futures, and spills for the results of any task."""

from toolsched.integrations.prefect.spilling import spill_result
from toolsched.integrations.prefect.submission import submit

__all__ = ["spill_result", "submit"]
