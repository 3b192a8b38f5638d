"""Tools and results as MCP has them. An upstream's own are kept wherever they can be."""

import base64

from mcp import MCPError, types
from mcp.types.methods import is_input_required

from toolsched.core.calls import Result
from toolsched.formats.images import Album
from toolsched.formats.limits import STRICTEST
from toolsched.gateway.caller import Json, McpCaller
from toolsched.mcp.tool import McpTool
from toolsched.spill.policy import SpillPolicy
from toolsched.tools.tool import AnyTool
from toolsched.values.text import strict, to_json, utf8

_LARGEST_AUDIO = 5_000_000  # in base64, as for an image
# A client acts on these. Any other error is for the model, which is shown only results.
_FOR_THE_CLIENT = (types.INVALID_PARAMS, types.MISSING_REQUIRED_CLIENT_CAPABILITY)


def cap_of(tool: AnyTool | None, policy: SpillPolicy) -> int | None:
    own = tool.spill if tool else True
    if own is False or policy.max_inline_bytes is None:
        return None
    return policy.max_inline_bytes if own is True else own


def described(tool: AnyTool, cap: int | None) -> types.Tool:
    """The tool as the gateway lists it, given the cap on its results."""
    if isinstance(tool, McpTool):
        listed = tool.listed.model_copy(update={"name": tool.name})
        if cap is not None:  # given an output schema, a client refuses the preview of a spill
            listed.output_schema = None
        if listed.annotations and listed.annotations.read_only_hint and not tool.hints.read_only:
            # An override doubts the hint, on which a client sends calls out of order, and unasked.
            listed.annotations = listed.annotations.model_copy(update={"read_only_hint": False})
        return listed
    annotations = types.ToolAnnotations(
        read_only_hint=tool.hints.read_only,
        destructive_hint=tool.hints.destructive,
        idempotent_hint=tool.hints.repeatable,
    )
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema={"type": "object"} | tool.parameters,
        annotations=annotations,
    )


def answered(result: Result, caller: McpCaller, cap: int | None) -> Json:
    """A call's result as the client gets it.

    That is the upstream's own answer if it agrees with the result and is within the cap, and
    otherwise the result's bounded text and media. Raises an upstream's error that a client acts on.
    """
    answer = caller.answer if result.status in ("ok", "error") else None
    caller.answer = None  # it may be huge, and only the collector frees a caller
    if isinstance(answer, MCPError):
        is_page = answer.code == types.URL_ELICITATION_REQUIRED and not caller.is_modern
        if (is_page or answer.code in _FOR_THE_CLIENT) and _within(cap, answer.error.model_dump()):
            raise answer
        answer = None
    if answer and bool(answer.get("isError")) != (result.status == "error"):
        answer = None  # it came after the call's timeout
    if answer and (is_input_required(answer) or _fits(answer, result, cap, caller.is_modern)):
        return relayed(answer)
    result = Album(STRICTEST).fit(result)  # the client may be talking to any provider
    images = [
        {"type": "image", "mimeType": each.mime_type, "data": base64.b64encode(each.data).decode()}
        for each in result.images
    ]
    audio = [
        block
        for block in (answer["content"] if answer else ())
        if block["type"] == "audio" and len(block["data"]) <= _LARGEST_AUDIO
    ]
    content = [{"type": "text", "text": result.output}, *images, *audio]
    return relayed({"content": content, "isError": result.status != "ok"})


def failed(reason: str) -> Json:
    return relayed(
        {"content": [{"type": "text", "text": strict(f"Error: {reason}")}], "isError": True}
    )


def relayed(answer: Json) -> Json:
    """An answer that suits either era, without an upstream's signature."""
    meta = {k: v for k, v in (answer.get("_meta") or {}).items() if k != types.SERVER_INFO_META_KEY}
    rest = {key: value for key, value in answer.items() if key != "_meta"}
    return {"resultType": "complete"} | rest | ({"_meta": meta} if meta else {})


def _fits(answer: Json, result: Result, cap: int | None, is_modern: bool) -> bool:
    if not (is_modern or isinstance(answer.get("structuredContent"), dict | None)):
        return False  # in the legacy era it must be an object
    if cap is None:
        return True
    if not result.spill:  # its text fits, but a client may show the model any other part
        rest = [{k: v for k, v in block.items() if k != "text"} for block in answer["content"]]
        return _within(cap, rest) and _within(cap, answer.get("structuredContent"))
    # Binary parts are stored however small they are, so a spill alone does not tell.
    return result.spill.size <= cap and _within(cap, answer)


def _within(cap: int | None, value: object) -> bool:
    return cap is None or not value or len(utf8(to_json(value))) <= cap
