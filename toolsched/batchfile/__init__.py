"""Reads a batch, or a provider message, from JSON or YAML at any fsspec location."""

import io
import json
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO

from toolsched import formats
from toolsched.batchfile.limits import MAX_BYTES, TOO_LARGE, check_json, check_yaml
from toolsched.core.calls import Call
from toolsched.core.errors import ConfigError, ToolschedError
from toolsched.core.graph import as_calls
from toolsched.spill.policy import SpillPolicy
from toolsched.spill.store import CHUNK, store_at
from toolsched.values.references import MAX_DEPTH
from toolsched.values.text import describe, label, unseen_space

_FORMS = 'a list of calls, {"calls": [...]}, or an assistant message from a provider'


def read_document(location: str, policy: SpillPolicy) -> Any:
    """The parsed content of a path, an fsspec URL, or `-` for standard input."""
    name = "standard input" if location == "-" else label(location, 200)
    data = _read(location, name, policy)
    suffix = Path(location).suffix.lower()
    is_json = suffix == ".json" or (suffix not in (".yaml", ".yml") and _starts_as_json(data))
    try:
        document = _load_json(data) if is_json else _load_yaml(data, name)
    except ToolschedError:
        raise
    except RecursionError:
        raise ConfigError(f"{name} nests more than {MAX_DEPTH} deep") from None
    except UnicodeError as error:
        raise ConfigError(f"{name} is not in UTF-8; save it as that ({error})") from None
    except ValueError as error:
        why = _cause(error) + unseen_space(data) if data.strip() else "it is empty"
        raise ConfigError(f"{name} is not valid {'JSON' if is_json else 'YAML'}: {why}") from None
    if document is None:
        raise ConfigError(f"{name} is empty; it should hold {_FORMS}")
    return document


def calls_in(document: Any) -> list[Call] | None:
    """The calls of a batch, or `None` for a provider message."""
    if isinstance(document, dict) and "calls" in document:
        if others := ", ".join(label(str(key)) for key in document if key != "calls"):
            raise ConfigError(f"a batch has no other key than 'calls', but this has {others}")
        if not isinstance(document["calls"], list):
            raise ConfigError("'calls' must be a list")
        return as_calls(document["calls"])
    if formats.is_message(document):
        return None
    if isinstance(document, list):
        return as_calls(document)
    raise ConfigError(f"the file should hold {_FORMS}")


def _read(location: str, name: str, policy: SpillPolicy) -> bytes:
    if location == "-":
        return _drain(sys.stdin.buffer, name)
    if "://" in location:
        folder, _, file = location.rpartition("/")
        store = store_at(folder, policy)
        _check_bytes(store.size(file), name)
        return store.read_whole(file)
    try:
        path = os.path.expanduser(location)  # noqa: PTH111 (pathlib's raises for `~draft.json`)
        with Path(path).open("rb") as file_:
            _check_bytes(os.fstat(file_.fileno()).st_size, name)
            return _drain(file_, name)
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror or describe(error)}") from None


def _drain(file: BinaryIO, name: str) -> bytes:
    """Read to the end in chunks: a pipe has no size, and `read(MAX_BYTES)` allocates that much."""
    data = io.BytesIO()
    while chunk := file.read(CHUNK):
        _check_bytes(data.tell() + len(chunk), name)
        data.write(chunk)
    return data.getvalue()


def _check_bytes(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise ConfigError(f"{name} {TOO_LARGE}")


def _cause(error: ValueError) -> str:
    """The parser's words, with what it stopped at, which is often what only looks like JSON."""
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    rest = error.doc[error.pos : error.pos + 30]
    if not rest.strip():
        what = "it ends too soon"
    elif rest.startswith(("//", "/*", "#")):
        what = "JSON has no comments"
    elif rest.startswith("```"):
        what = "remove the code fence"
    elif rest[0] in "]}" and error.doc[: error.pos].rstrip().endswith(","):
        what = "remove the trailing comma"
    else:
        what = f"{error.msg.removesuffix(' at')} at {label(rest, 20)}"
    return f"{what}: line {error.lineno} column {error.colno}"


def _starts_as_json(data: bytes) -> bool:
    return data.lstrip().startswith((b"{", b"["))


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An object from its members. A repeated key is refused, as it would drop a value."""
    found = dict(pairs)
    if len(found) < len(pairs):
        (key, _), *_ = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key '{label(key)}' appears twice in one object")
    return found


def _load_json(data: bytes) -> Any:
    text = data.decode(json.detect_encoding(data), "surrogatepass")
    check_json(text)
    return json.loads(text, object_pairs_hook=_unique)


def _load_yaml(data: bytes, name: str) -> Any:
    """YAML 1.2, where `no` is a string. Dates stay text too, as they would in JSON."""
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import SafeConstructor
    from ruamel.yaml.error import YAMLError

    class Constructor(SafeConstructor):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            mapping = super().construct_mapping(node, deep)
            if node.merge:  # beside a `<<`, ruamel.yaml lets a repeated key pass
                _unique([(str(key.value), None) for key, _ in node.value[len(node.merge) :]])
            return mapping

    for tag in "timestamp", "value", "merge":  # a date, and a value that is `=` or `<<`
        Constructor.add_constructor(f"tag:yaml.org,2002:{tag}", Constructor.construct_yaml_str)
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = Constructor
    try:
        check_yaml(data, name)
        documents = [each for each in yaml.load_all(data) if each is not None]
    except YAMLError as error:
        if isinstance(error.__context__, UnicodeError):
            raise error.__context__ from None
        if mark := getattr(error, "problem_mark", None):
            problem = label(str(getattr(error, "problem", "")), 200)
            raise ValueError(f"{problem}: line {mark.line + 1} column {mark.column + 1}") from None
        raise ValueError(" ".join(str(error).split())) from None
    except (AssertionError, LookupError, OverflowError, TypeError) as error:  # as for `!!bool x`
        raise ValueError(label(describe(error), 200)) from None
    if len(documents) > 1:
        raise ValueError(f"it holds {len(documents)} documents, and a batch is one")
    return documents[0] if documents else None
