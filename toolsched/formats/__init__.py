"""Provider messages: one module for each format, with the members of `Format`."""

from typing import Any, Literal

from toolsched.core.errors import ConfigError, PlanError
from toolsched.formats import (
    anthropic,
    bedrock,
    gemini,
    gemini_interactions,
    ollama,
    openai_chat,
    openai_responses,
)
from toolsched.formats.common import Format, field, items
from toolsched.formats.message import Message, check
from toolsched.tools.toolbox import Toolbox

Provider = Literal[
    "anthropic",
    "bedrock",
    "gemini",
    "gemini-interactions",
    "ollama",
    "openai-chat",
    "openai-responses",
]
PROVIDERS = "OpenAI, Anthropic, Gemini, Bedrock or Ollama"

# The first format that owns a message reads it, so each stands ahead of any that it resembles.
_FORMATS: dict[str, Format] = {
    "ollama": ollama,
    "openai-chat": openai_chat,
    "gemini-interactions": gemini_interactions,
    "openai-responses": openai_responses,
    "anthropic": anthropic,
    "gemini": gemini,
    "bedrock": bedrock,
}


def by_name(name: str) -> Format:
    if name not in _FORMATS:
        known = ", ".join(sorted(_FORMATS))
        raise ConfigError(f"unknown provider format {name!r}; use one of {known}")
    return _FORMATS[name]


def is_message(message: Any) -> bool:
    return _owner(message) is not None


def _owner(message: Any) -> Format | None:
    # A message of plain text looks the same everywhere, and holds no call in any format.
    plain = None if field(message, "role") is None else openai_chat
    return next((each for each in _FORMATS.values() if each.owns(message)), plain)


def read(message: Any, toolbox: Toolbox | None = None) -> Message:
    """Check a whole message. The toolbox tells which tool a call in a namespace means."""
    kind = type(message).__name__
    provider = openai_chat if message == [] else _owner(message)
    if provider is None:
        raise PlanError(f"this {kind} is not an assistant message or a response from {PROVIDERS}")
    if _has_framework_calls(message):
        raise PlanError(
            f"the tool calls in this {kind} are not in a format of {PROVIDERS}; "
            "for LangChain and Pydantic AI, use toolsched.integrations"
        )
    return check(provider, provider.transcribe(message), toolbox)


def _has_framework_calls(message: Any) -> bool:
    """Whether it has LangChain's or Pydantic AI's calls, which would pass for nameless ones."""
    calls = (call for call in items(message, "tool_calls") if not field(call, "function", "custom"))
    return any(field(call, "args", "tool_name") is not None for call in calls)


def of_event(event: Any) -> Format | None:
    return next((each for each in _FORMATS.values() if each.owns_event(event)), None)
