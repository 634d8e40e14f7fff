"""Components with validated options: their stable description, and their construction from a spec."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from numbers import Number
from pathlib import PurePath
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from shapeval.errors import ShapevalError, summarize_error
from shapeval.fingerprint import compute_fingerprint
from shapeval.hashing import hash_json

T = TypeVar("T")
Spec = str | dict[str, Any]
"""A name, ``{name: ..., option: ...}`` or ``{class_path: ..., init_args: {...}}``."""


class Options(BaseModel):
    """An immutable object whose fields are its options, validated on construction.

    Attributes:
        cache_name: The name of a built-in class in storage keys and seeds. It stays when the class is renamed.
        cache_version: Increment it when the class computes other results. Stored results are then recomputed.
        added_options: Options added after the class was released. They enter the key only when set to a value other
            than their default, so stored results stay valid.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, validate_default=True)

    cache_name: ClassVar[str]
    cache_version: ClassVar[int] = 1
    added_options: ClassVar[tuple[str, ...]] = ()

    def __init__(self, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            detail = error.errors()[0]
            reason = detail["msg"].removeprefix("Value error, ")
            subject = type(self).__name__
            if detail["loc"]:
                subject += f" option '{detail['loc'][0]}'"
            if detail["type"] == "extra_forbidden":
                reason = f"no such option (it has: {', '.join(type(self).model_fields) or 'none'})"
            elif detail["loc"] and detail["type"] != "missing":
                reason = f"{reason.removesuffix('.')} (got {detail['input']!r:.60})"
            raise ShapevalError(f"{subject}: {reason}") from None

    def describe(self) -> dict[str, Any]:
        """Return the class and the options as JSON. Seeds hash it, and storage keys add a plug-in's fingerprint."""
        fields = type(self).model_fields
        description = describe_class(type(self))
        for name, value in self:
            if name not in self.added_options or value != fields[name].default:
                description[name] = describe_value(value)
        return description

    def uses_plugin(self) -> bool:
        """Return whether this object, or one of its options, is an instance of a user's class."""
        return is_plugin(type(self)) or any(isinstance(value, Options) and value.uses_plugin() for _, value in self)


def is_plugin(cls: type) -> bool:
    """Return whether ``cls`` is defined outside this package."""
    return not cls.__module__.startswith("shapeval.")


def describe_class(cls: type) -> dict[str, Any]:
    """Identify a built-in class by its ``cache_name``, and a plug-in by its name and a hash of its source."""
    description: dict[str, Any] = {"class": vars(cls).get("cache_name", cls.__name__)}
    if is_plugin(cls):
        description |= _describe_source(cls)
    version = getattr(cls, "cache_version", 1)
    if version > 1:
        description["version"] = version
    return description


@lru_cache
def _describe_source(cls: type) -> dict[str, str]:
    """Hash the source once, so that editing the file during a job does not change the seeds."""
    with suppress(OSError, TypeError):  # A class defined in an interactive session has no source file.
        return {"source": hash_json(inspect.getsource(cls))}
    return {}


def describe_value(value: Any) -> Any:
    """Convert an option to a value that is equal in every process. A tensor or another object gives only its type."""
    if isinstance(value, Options):
        return value.describe()
    if isinstance(value, Mapping):
        return {str(describe_value(key)): describe_value(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        elements = [describe_value(element) for element in value]
        return elements if isinstance(value, list) else tuple(elements)
    if isinstance(value, set | frozenset):
        return sorted(map(describe_value, value), key=str)
    if value is None or isinstance(value, str | Number | PurePath | Enum):
        return value
    return f"<{type(value).__name__}>"


def are_equivalent(first: Any, second: Any) -> bool:
    """Return whether two components have the same options, including tensors and other objects."""
    if first is second:
        return True
    if first.describe() != second.describe():
        return False
    uses_plugin = first.uses_plugin() if isinstance(first, Options) else is_plugin(type(first))
    return not uses_plugin or compute_fingerprint(first) == compute_fingerprint(second)


def import_object(class_path: str) -> Any:
    """Import the object at the dotted ``class_path``."""
    try:
        return pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ShapevalError(f"Cannot import '{class_path}': {summarize_error(error)}") from error


def instantiate_spec(spec: Any, base: type[T], create_builtin: Callable[..., T]) -> tuple[str, T]:
    """Convert a spec, or an instance of ``base``, to ``(label, instance)``.

    ``create_builtin(name, **options)`` constructs the components that have a registered name.
    """
    if isinstance(spec, base):
        return type(spec).__name__, spec
    entry = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    label = entry.pop("label", None)
    name = entry.pop("name", None) or entry.pop("class_path", None)
    options = entry.pop("init_args", {}) | entry
    if isinstance(name, base) and not options:
        return str(label or type(name).__name__), name
    if not isinstance(name, str):
        raise ShapevalError(f"Expected a name, or a mapping with a name or a class_path, but got {spec!r}.")
    if "." not in name:
        return str(label or name), create_builtin(name, **options)
    cls = import_object(name)
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise ShapevalError(f"class_path '{name}' must be a subclass of shapeval's {base.__name__}.")
    return str(label or cls.__name__), cls(**options)


def instantiate_specs(specs: Iterable[Any], base: type[T], create_builtin: Callable[..., T]) -> dict[str, T]:
    """Apply :func:`instantiate_spec` to each spec, and return the instances by label."""
    instances: dict[str, T] = {}
    for spec in specs:
        label, instance = instantiate_spec(spec, base, create_builtin)
        if not are_equivalent(instances.setdefault(label, instance), instance):
            raise ShapevalError(
                f"'{label}' is listed twice with different options. Give each entry its own `label`, "
                f"as in {{name: ..., label: ...}}."
            )
    return instances
