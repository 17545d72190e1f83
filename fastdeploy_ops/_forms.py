"""Picks the form of an op that a direct call means, among those that FastDeploy's releases have had."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastdeploy_ops._dispatch import Function, entry_points
from fastdeploy_ops._library import entries_of
from fastdeploy_ops._upstream.form import Form
from fastdeploy_ops._upstream.manifest import RELEASES
from fastdeploy_ops._upstream.records import RECORDS

_VARIABLE = "FASTDEPLOY_OPS_UPSTREAM_VERSION"
_chosen: str | None = None


def set_upstream_version(version: str) -> str:
    """Choose the FastDeploy release, such as "2.6", for the calls that look the same in several.

    The default is FASTDEPLOY_OPS_UPSTREAM_VERSION, or else "2.3". Returns the choice that held before.
    """
    global _chosen
    previous = _release()
    _chosen = _checked("set_upstream_version: argument 'version'", version)
    _forms_taking.cache_clear()
    return previous


def _checked(source: str, version: str) -> str:
    if version not in RELEASES:
        raise ValueError(f"{source}: expected one of {', '.join(map(repr, RELEASES))}, got {version!r}")
    return version


def explicit_release() -> str | None:
    given = os.environ.get(_VARIABLE)
    return _chosen or (_checked(_VARIABLE, given) if given else None)


def _release() -> str:
    return explicit_release() or RELEASES[0]


def shown_as(names: str) -> Callable[[Function], Function]:
    """Give a function of several forms the signature of its first, for `help` and `inspect`."""

    def decorate(function: Function) -> Function:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names.split()])
        function.__signature__ = signature  # type: ignore[attr-defined]
        return function

    return decorate


def call_form(op: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The call means the form of the nearest release that takes its number of arguments and its keywords."""
    for entry, parameters in _forms_taking(op, len(arguments) + len(keywords)):
        if not keywords:
            return getattr(entry_points(), entry)(*arguments)
        later = parameters[len(arguments) :]
        if keywords.keys() == set(later):
            return getattr(entry_points(), entry)(*arguments, *(keywords[name] for name in later))
    signatures = " or ".join(dict.fromkeys(f"({', '.join(form.parameters)})" for form in _forms_of(op)))
    given = f"{len(arguments)} positional arguments and the keywords {sorted(keywords)}"
    raise TypeError(f"{op}: expected {signatures}, got {given}")


def _forms_of(op: str) -> list[Form]:
    return [Form.declared(op, entry.partition("__")[2]) for entry in entries_of(op)]


@functools.cache
def _forms_taking(op: str, count: int) -> list[tuple[str, list[str]]]:
    chosen, labels = RELEASES.index(_release()), RECORDS[op].labels

    def distance(form: Form) -> int:
        releases = (release for release, label in labels.items() if label == form.label)
        return min((abs(RELEASES.index(release) - chosen) for release in releases), default=len(RELEASES))

    fitting = sorted((form for form in _forms_of(op) if len(form.parameters) == count), key=distance)
    return [(form.entry, form.parameters) for form in fitting]
