"""Describe a type as pydantic does, and add what it checks but leaves out of its JSON Schema."""

import re
import sys
from typing import Any
from urllib.parse import uses_netloc

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from llamakv.core.json_schema.keys import spelt_names


class Describer(GenerateJsonSchema):
    """Under pydantic's own schemas, a grammar would allow answers that pydantic then refuses."""

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().dict_schema(schema)
        if "patternProperties" in described:
            described["additionalProperties"] = False
        elif keys := schema.get("keys_schema"):
            # A key is a string already, so a decimal has no second form.
            kind = {"type": "number"} if keys["type"] == "decimal" else self.generate_inner(keys)
            if names := spelt_names(kind, self._target):
                described["propertyNames"] = names
        return described

    ordered_dict_schema = counter_schema = frozendict_schema = dict_schema

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        """A string can be held to no bound but a sign. It stays where a float would lose digits."""
        if self.mode != "validation":
            return super().decimal_schema(schema)
        number: JsonSchemaValue = super().decimal_schema(schema)["anyOf"][0]
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        is_unsigned = schema.get("ge") == 0
        is_bounded = len(number) > 1 + is_unsigned
        is_long = max(digits or 0, places or 0) > sys.float_info.dig
        whole, fraction = "[0-9]+", r"(\.[0-9]+)?"
        if places is not None:
            number.setdefault("multipleOf", 1 / 10**places)
            fraction = rf"(\.[0-9]{{1,{places}}})?" if places else ""
        if digits is not None:
            room = max(digits - (places or 0), 0)
            for key, limit in (("exclusiveMinimum", -(10**room)), ("exclusiveMaximum", 10**room)):
                number[key] = (min if limit > 0 else max)(limit, number.get(key, limit))
            whole = f"[0-9]{{1,{room}}}" if room else "0"
        sign = "" if is_unsigned else "-?"
        power = "([eE][+-]?[0-9]+)?" if digits is None and places is None else ""
        text = {"type": "string", "pattern": f"^{sign}{whole}{fraction}{power}$"}
        return number if is_bounded and not is_long else {"anyOf": [number, text]}

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        return _local_if_naive(super().datetime_schema(schema), schema)

    def time_schema(self, schema: Any) -> JsonSchemaValue:
        """People seldom give a time of day a zone, and a model that must have one invents it."""
        described = super().time_schema(schema)
        if schema.get("tz_constraint") is None and "format" in described:
            return {"anyOf": [described | {"format": "time-local"}, described]}
        return _local_if_naive(described, schema)

    def url_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().url_schema(schema)
        if schemes := schema.get("allowed_schemes"):
            with_host = schemes if schema.get("host_required") else uses_netloc
            starts = (re.escape(name) + ("://" if name in with_host else ":") for name in schemes)
            described["pattern"] = f"^({'|'.join(starts)})"
        return described

    def _target(self, schema: JsonSchemaValue) -> JsonSchemaValue:
        """A recursive type's definition may be unfinished."""
        return ("$ref" in schema and self.get_schema_from_definitions(schema["$ref"])) or schema


def _local_if_naive(described: JsonSchemaValue, schema: Any) -> JsonSchemaValue:
    """JSON Schema's formats have a time zone. These names are from OpenAPI's registry."""
    if schema.get("tz_constraint") == "naive" and "format" in described:
        described["format"] += "-local"
    return described
