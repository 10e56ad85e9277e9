"""Explicit mappings between saved JSON keys and dataclass fields."""

import json
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any


@cache
def _get_type_adapter(value_type: Any) -> Any:
    from pydantic import TypeAdapter  # slow to import

    return TypeAdapter(value_type)


def validate_json_value(value_type: Any, value: Any) -> Any:
    """Convert parsed JSON to `value_type`, or raise ValueError."""
    return _get_type_adapter(value_type).validate_python(value)


class Schema[Value]:
    """The saved form of one dataclass, so that renaming a field does not change any file.

    Args:
        value_type: The dataclass.
        fields_by_key: The field that each saved key holds, in the order of the file. It must cover
            every field, so a field cannot be added or renamed without a decision about its key.
        is_strict: Whether `load` rejects unknown keys, and values that would need a conversion.
    """

    def __init__(
        self, value_type: type[Value], fields_by_key: Mapping[str, str], is_strict: bool = False
    ) -> None:
        field_names = {field.name for field in fields(value_type)}  # type: ignore[arg-type]
        if mismatched_names := field_names ^ set(fields_by_key.values()):
            raise TypeError(
                f"The schema of {value_type.__name__} and its fields differ in "
                f"{sorted(mismatched_names)}. Map each field to a saved key."
            )
        self._value_type: Any = value_type
        self._fields_by_key = fields_by_key
        self._is_strict = is_strict

    def dump(self, value: Value) -> dict[str, Any]:
        """Return `value` as parsed JSON, in which tuples are lists."""
        items = {key: getattr(value, field) for key, field in self._fields_by_key.items()}
        return json.loads(json.dumps(items))

    def load(self, saved: Any) -> Value:
        """Build a value from parsed JSON, or raise ValueError. An absent key has its default."""
        if not isinstance(saved, dict):
            raise ValueError(f"expected a JSON object, got a {type(saved).__name__}")
        if self._is_strict and (unknown_keys := saved.keys() - self._fields_by_key.keys()):
            raise ValueError(f"the key {min(unknown_keys)!r} is unknown")
        items = {field: saved[key] for key, field in self._fields_by_key.items() if key in saved}
        adapter = _get_type_adapter(self._value_type)
        return adapter.validate_json(json.dumps(items), strict=self._is_strict)
