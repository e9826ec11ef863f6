"""Reads a checkpoint's JSON files, naming the file and the key when something is wrong."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omnijax.errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    """Gives checked access to the values of a JSON object, which `where` names in errors.

    Where a method takes several keys the first one present wins; null counts as absent.
    """

    values: Mapping[str, Any]
    where: str

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        """Parses a JSON file, with or without a byte order mark."""
        try:
            values = json.loads(path.read_bytes())
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
        except ValueError as error:
            raise CheckpointError(f"cannot read {path} as JSON: {error}") from None
        if not isinstance(values, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    def get(self, *keys: str, default: Any = None) -> Any:
        """Returns a value without checking its type, or `default` if none of the keys is present."""
        return next((self.values[key] for key in keys if self.values.get(key) is not None), default)

    def integer(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        """Returns a whole number of at least `least`. It must be present unless it has a default."""
        value = self._typed(keys, default, int, "a whole number")
        if value < least:
            raise self.error(f"{keys[0]} must be at least {least}, not {value}")
        return value

    def token(self, *keys: str, vocab_size: int, default: int | None = None) -> int:
        """Returns a token id, after checking that it lies within the vocabulary."""
        if (value := self.integer(*keys, default=default, least=0)) >= vocab_size:
            raise self.error(f"{keys[0]} = {value} is outside the vocabulary of {vocab_size}")
        return value

    def number(self, *keys: str, default: float | None = None) -> float:
        """Returns a number as a float. It must be present unless it has a default."""
        return float(self._typed(keys, default, int | float, "a number"))

    def section(self, *keys: str, optional: bool = False) -> "ConfigFile":
        """Returns a nested object. With `optional`, one that is absent counts as empty."""
        return ConfigFile(self._typed(keys, {} if optional else None, dict, "an object"), f"{self.where}, {keys[0]}")

    def sections(self, key: str) -> list["ConfigFile"]:
        """Returns the objects in the list under `key`."""
        items = self._typed((key,), None, list, "a list")
        return [ConfigFile({f"{key}[{i}]": item}, self.where).section(f"{key}[{i}]") for i, item in enumerate(items)]

    def integers(
        self, key: str, *, default: list[int] | None = None, least: int = 1, count: int | None = None
    ) -> tuple[int, ...]:
        """Returns a list of whole numbers of at least `least`. With `count` it must hold exactly that many."""
        items = self._typed((key,), default, list, "a list")
        if count not in (None, len(items)):
            raise self.error(f"{key} must hold {count} numbers, not {len(items)}")
        return tuple(ConfigFile({key: item}, self.where).integer(key, least=least) for item in items)

    def choice(self, key: str, *supported: Any) -> Any:
        """Returns the value of `key`, which must be one of `supported`. An absent key gives the first of them."""
        value = self.get(key, default=supported[0])
        if value not in supported:
            options = " or ".join(json.dumps(option) for option in supported)
            raise self.error(f"{key} = {json.dumps(value)} is not supported, only {options}")
        return value

    def rope_base(self) -> float:
        """Returns the base of the rotary positions, from either of the places where transformers writes it.

        Raises if the config scales the positions.
        """
        for key in ("rope_parameters", "rope_scaling"):
            section = self.section(key, optional=True)
            for kind in ("rope_type", "type"):
                if section.get(kind) == "linear":  # which, with a factor of 1, scales nothing
                    section.choice("factor", 1)
                else:
                    section.choice(kind, "default")
        nested = self.section("rope_parameters", optional=True)
        return (nested if nested.get("rope_theta") else self).number("rope_theta")

    def error(self, message: str) -> CheckpointError:
        """Returns an error whose message starts with this object's file and section."""
        return CheckpointError(f"{self.where}: {message}")

    def _typed(self, keys: tuple[str, ...], default: Any, kind: Any, description: str) -> Any:
        value = self.get(*keys, default=default)
        if value is None:
            raise self.error(f"{keys[0]} is missing")
        if not isinstance(value, kind) or isinstance(value, bool):
            raise self.error(f"{keys[0]} must be {description}, not {json.dumps(value)[:40]}")
        return value
