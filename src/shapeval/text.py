"""Prepare text that comes from users' files and errors for a terminal or for a shared report."""

import os
import re
from pathlib import PurePath
from typing import Any

CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ROOT = r"(?:~?/|[A-Za-z]:[\\/]|\\\\)"
ABSOLUTE_DIRECTORY_PATTERN = re.compile(
    rf"(?<=['\"]){_ROOT}[^'\"\n]*[\\/](?=[^'\"\n\\/])"  # In quotes, up to the last separator.
    # Without quotes, a directory name may contain spaces unless the next word starts another path.
    rf"|(?<![\w.:/\\<)\]])(?:file://)?{_ROOT}(?:[^\s\\/]+(?: [^\s\\/:'\"]+){{0,3}}[\\/]+(?=\S))+"
)
URL_CREDENTIALS_PATTERN = re.compile(r"(?<=://)[^\s/]+@")
SECRET_KEY_PATTERN = re.compile(
    r"(?:token|secret|passw(?:or)?d|credentials?|\bauth|authorization|(?:api|access|secret|private)[_-]?key)$", re.I
)


def escape_control_characters(text: str) -> str:
    r"""Replace the characters that a terminal would interpret by their escape sequences.

    >>> print(escape_control_characters("\x1b[2Jcat\n.png"))
    \x1b[2Jcat\n.png
    """
    return CONTROL_CHARACTER_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def strip_absolute_paths(text: str) -> str:
    """Reduce each absolute path in ``text`` to its last component, and remove the credentials of URLs.

    >>> strip_absolute_paths("Cannot read '/home/me/my images/a.jpg' as cats/a.jpg.")
    "Cannot read 'a.jpg' as cats/a.jpg."
    """
    return ABSOLUTE_DIRECTORY_PATTERN.sub("", URL_CREDENTIALS_PATTERN.sub("", text))


def redact_config(value: Any) -> Any:
    """Reduce each absolute path in a nested configuration to its last component, and hide its credentials.

    >>> redact_config({"root": "/home/me/photos", "files": ["/data/a.jpg"], "class_token": True})
    {'root': 'photos', 'files': ['a.jpg'], 'class_token': True}
    >>> redact_config({"hf_token": "abc", "apiKey": "abc", "url": "https://me:abc@example.org/v1"})
    {'hf_token': '…', 'apiKey': '…', 'url': 'https://example.org/v1'}
    """
    if isinstance(value, dict):
        return {key: "…" if _is_secret(key, element) else redact_config(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [redact_config(element) for element in value]
    if isinstance(value, str):
        return PurePath(value).name if PurePath(value).is_absolute() else strip_absolute_paths(value)
    return value


def _is_secret(key: object, value: object) -> bool:
    return not isinstance(value, bool | None) and SECRET_KEY_PATTERN.search(str(key)) is not None


def make_relative_names(names: list[str]) -> list[str]:
    """Drop the directories that all ``names`` share if they are absolute paths, so that a run holds no private path."""
    if not all(map(os.path.isabs, names)):
        return names
    root = os.path.commonpath([PurePath(name).parent for name in names])
    return [PurePath(name).relative_to(root).as_posix() for name in names]
