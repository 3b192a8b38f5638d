"""Describes tools to a provider, so that no one of them can make it refuse the request."""

import logging
from collections.abc import Mapping
from weakref import WeakSet

from toolsched.formats.common import Format, Json
from toolsched.formats.limits import ProviderLimits
from toolsched.formats.schemas import Unfit, fit
from toolsched.tools.tool import AnyTool
from toolsched.values.text import label, strict

logger = logging.getLogger("toolsched")

_reported: WeakSet[AnyTool] = WeakSet()  # an agent asks for its definitions on every turn


def offer(
    tools: Mapping[str, AnyTool], to: Format, limits: ProviderLimits | None = None
) -> list[Json]:
    """The definitions of tools that are given by their legal names."""
    limits = limits or to.LIMITS
    definitions = []
    for name, tool in tools.items():
        try:
            schema, faults = fit(tool.parameters, limits)
        except Unfit as error:
            logger.warning("The tool '%s' is not offered, because %s.", name, error)
            continue
        if faults and tool not in _reported:
            _reported.add(tool)
            left_out = label("; ".join(faults), 300)
            logger.warning("The tool '%s' is offered without these parts: %s", name, left_out)
        definitions.append(to.definition(name, strict(tool.description), schema))
    if limits.tools and len(definitions) > limits.tools:  # a compatible server may take them all
        advice = "%d tools are offered, and the provider's own API takes %d. Offer fewer."
        logger.warning(advice, len(definitions), limits.tools)
    return definitions
