"""A model of a tool's arguments, with a JSON Schema that offers only what the model accepts."""

from functools import cached_property
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import to_jsonable_python

from toolsched.tools.schemas import Schema, applicable, rewrite
from toolsched.values.references import BadArguments
from toolsched.values.text import problems, to_json

_CHOICES = "x-choices"
_HASHABLE = {"type": ["string", "number", "boolean", "null"]}
_KEY_PATTERNS = {
    "int": r"^-?[0-9]+$",
    "float": r"^-?[0-9]+(\.[0-9]+)?$",
    "bool": r"^(true|false)$",
}


class Conversion:
    def __init__(self, model: type[BaseModel]) -> None:
        self._model = model
        self.schema = model.model_json_schema(schema_generator=_Offered)
        del self.schema["title"]

    def convert(self, arguments: dict[str, Any]) -> BaseModel:
        """Pydantic refuses some JSON that fits its own schema, so that gets a second reading.

        A strict tuple or date has no other way to arrive, nor has `Literal[Colour.RED]`.
        """
        try:
            return self._model.model_validate(arguments)
        except ValidationError as error:
            refusal = error
        if self._fits(arguments):
            try:
                meant = rewrite(arguments, self._marked, self._meaning)
                return self._model.model_validate(meant, strict=False, by_name=True)
            except ValidationError as error:
                refusal = error
        raise BadArguments(problems(refusal))

    def _fits(self, arguments: dict[str, Any]) -> bool:
        from toolsched.tools.validation import checker

        return next(checker(self.schema)(arguments), None) is None

    @cached_property
    def _marked(self) -> Schema:
        return self._model.model_json_schema(schema_generator=_Marked)

    def _meaning(self, value: Any, schemas: list[Any]) -> Any:
        """The Python value that a part of the JSON stands for."""
        options = applicable(schemas, self._marked)
        for choice in _choices(options):
            if to_jsonable_python(choice) == value:
                return choice
        if type(value) is float and value.is_integer():
            return int(value) if any(o.get("type") == "integer" for o in options) else value
        if type(value) is dict:
            names = applicable((each.get("propertyNames") for each in options), self._marked)
            keys = {_as_key(choice): choice for choice in _choices(names)}
            return {keys.get(key, key): item for key, item in value.items()}
        return value


def _choices(options: list[Schema]) -> list[Any]:
    return [choice for option in options if _CHOICES in option for choice in option[_CHOICES]()]


def _as_key(choice: Any) -> str:
    form = to_jsonable_python(choice)
    return form if isinstance(form, str) else to_json(form)


def _listed(schema: Any) -> list[Any]:
    """The values that a core schema of an enum or a literal allows."""
    return list(schema.get("members") or schema.get("expected") or ())


class _Offered(GenerateJsonSchema):
    """No titles, which only spend tokens; and any JSON for a type that has no schema."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return {}

    def set_schema(self, schema: Any) -> JsonSchemaValue:
        """An array or an object cannot be hashed, unless the items' type makes it so."""
        offered = super().set_schema(schema)
        return offered if offered.get("items") else offered | {"items": _HASHABLE}

    frozenset_schema = set_schema

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        """A key is text in JSON, so the schema must say which texts are keys of this type."""
        offered, keys = super().dict_schema(schema), schema.get("keys_schema", {})
        if pattern := _KEY_PATTERNS.get(keys.get("type")):
            offered["propertyNames"] = {"pattern": pattern}
        elif choices := _listed(keys):
            offered["propertyNames"] = {"enum": [_as_key(choice) for choice in choices]}
        return offered


class _Marked(_Offered):
    """Each list of choices also has its Python values, in a function that pydantic leaves whole."""

    def literal_schema(self, schema: Any) -> JsonSchemaValue:
        return super().literal_schema(schema) | {_CHOICES: lambda: _listed(schema)}

    def enum_schema(self, schema: Any) -> JsonSchemaValue:
        return super().enum_schema(schema) | {_CHOICES: lambda: _listed(schema)}

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        keys = {_CHOICES: lambda: _listed(schema.get("keys_schema", {}))}
        return super().dict_schema(schema) | {"propertyNames": keys}
