"""Rules for which environment arguments may be saved, loaded from a file, printed and published."""

import re
from collections.abc import Iterator
from numbers import Integral
from pathlib import PurePath
from typing import Any

from zoo.storage.environment.literals import is_literal

SECRET_NAME = re.compile(
    r"token(?!s)|secret|passw|pwd|credential|auth|cookie|(api|access|private|licen[cs]e).?key|^key$", re.I
)
# Only as the last word of a name: `db_pass` is a secret, and `pass_reward` is not.
SECRET_SUFFIX = re.compile(r"(^|[\W_])(pass(phrase|code)?|pw|pin(.?code)?|otp|login|key|headers|creds)$", re.I)
LOCATION_NAME = re.compile(
    r"(^|_)(file|path|dir|folder|ur[li]|host|address|endpoint|user|entry_point|module)(name)?s?$", re.I
)
# One short word, such as `8x8` or `rgb_array`. Paths, addresses and module names all have other characters.
PLAIN_WORD = re.compile(r"[\w +-]{0,64}")
TOKEN_LIKE = re.compile(r"(?=.*\d)(?=.*[a-z]).{20,}|(hf|sk|gh[pos])[-_].{8,}", re.I)
PATH_LIKE = re.compile(r"[/\\]|^~")
# An integer with this many significant digits may be an account or a telephone number.
MIN_IDENTIFIER_DIGITS = 8


def is_trusted(name: str, value: Any) -> bool:
    """Whether a file may supply this argument: a literal that names no file, host or module."""
    return is_literal(value) and all(_is_trusted_leaf(keys, leaf) for keys, leaf in _walk_leaves((name,), value))


def is_storable(name: str, value: Any) -> bool:
    """Whether a run saves this argument. Otherwise it is withheld, and the user must pass it again."""
    return is_trusted(name, value) and not is_secret(name, value)


def is_public(name: str, value: Any, is_builtin: bool) -> bool:
    """Whether this argument is published by default. `is_builtin` is whether Gymnasium or ALE defines it.

    No list of secret names is complete, so text arguments of other code are never public, dict keys included.
    """
    leaves = (leaf for _, leaf in _walk_leaves((name,), value))
    return is_storable(name, value) and (is_builtin or not any(map(_may_identify, leaves)))


def is_secret(name: str, value: Any) -> bool:
    """Whether a value must not be printed, even in the user's own terminal."""
    if not is_literal(value):
        return _is_secret_name(name)
    leaves = [(keys, leaf) for keys, leaf in _walk_leaves((name,), value) if not isinstance(leaf, bool | None)]
    has_secret_text = any(isinstance(leaf, str) and _is_secret_text(leaf) for _, leaf in leaves)
    return has_secret_text or any(_is_secret_name(key) for keys, _ in leaves for key in keys)


def is_private_setting(name: str, value: Any) -> bool:
    """Whether a setting, such as a plugin's, appears to contain a path, an address or a secret."""
    if isinstance(value, dict):
        return any(is_private_setting(f"{name}_{key}", item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(is_private_setting(name, item) for item in value)
    # A registered encoder's name may be as long as a token, and the agent can't load without it.
    if not isinstance(value, str) or name == "encoder":
        return False
    return (
        _is_secret_text(value) or _is_secret_name(name) or bool(LOCATION_NAME.search(name) or PATH_LIKE.search(value))
    )


def _walk_leaves(keys: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each scalar of a literal, dict keys included, with the argument's name and the enclosing str keys."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _walk_leaves((), key)
            yield from _walk_leaves((*keys, key) if isinstance(key, str) else keys, item)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _walk_leaves(keys, item)
    else:
        yield keys, value


def _is_trusted_leaf(keys: tuple[str, ...], leaf: Any) -> bool:
    if isinstance(leaf, bytes):
        leaf = re.sub(rb"[^ -~]", b"_", leaf).decode()
    if isinstance(leaf, str):
        return bool(PLAIN_WORD.fullmatch(leaf)) and not any(map(LOCATION_NAME.search, keys))
    return leaf is not ... and not isinstance(leaf, PurePath)


def _may_identify(leaf: Any) -> bool:
    if isinstance(leaf, Integral):
        return len(str(abs(int(leaf))).rstrip("0")) >= MIN_IDENTIFIER_DIGITS
    return isinstance(leaf, str | bytes) and bool(leaf)


def _is_secret_name(name: str) -> bool:
    return bool(SECRET_NAME.search(name) or SECRET_SUFFIX.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))


def _is_secret_text(text: str) -> bool:
    return bool(re.search(r"://.*[@?]", text) or (PLAIN_WORD.fullmatch(text) and TOKEN_LIKE.fullmatch(text)))
