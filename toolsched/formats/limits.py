"""What a provider refuses a whole request for, where the providers differ."""

from dataclasses import dataclass

_EVERYONES_IMAGES = frozenset({"image/png", "image/jpeg", "image/webp"})


@dataclass(frozen=True)
class ProviderLimits:
    """What one provider takes in a request. Images and bytes are those of a whole request."""

    any_key: bool = True  # otherwise a property's name must be plain
    required_loops: bool = True  # whether a schema may contain itself as a part that is required
    tools: int | None = None
    image_types: frozenset[str] = _EVERYONES_IMAGES | {"image/gif"}
    images: int = 0
    request_bytes: int = 0


ANTHROPIC = ProviderLimits(any_key=False, images=100, request_bytes=32_000_000)
OPENAI_CHAT = ProviderLimits(tools=128, image_types=frozenset())
OPENAI_RESPONSES = ProviderLimits(images=500, request_bytes=50_000_000)
GEMINI = ProviderLimits(
    required_loops=False,
    tools=512,
    image_types=_EVERYONES_IMAGES,
    images=3000,
    request_bytes=20_000_000,
)
BEDROCK = ProviderLimits(any_key=False, images=20, request_bytes=20_000_000)
# Ollama states no limits, so these only keep a reply bounded.
OLLAMA = ProviderLimits(image_types=_EVERYONES_IMAGES, images=100, request_bytes=20_000_000)

STRICTEST = ProviderLimits(
    any_key=False,
    required_loops=False,
    image_types=_EVERYONES_IMAGES,
    images=ANTHROPIC.images,
    request_bytes=GEMINI.request_bytes,
)
"""For an agent framework, which may be talking to any of them."""
