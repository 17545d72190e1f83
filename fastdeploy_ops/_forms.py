"""Picks the form of an op that a call means, among those that FastDeploy's releases have had."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from paddle.base.data_feeder import convert_dtype

from fastdeploy_ops._dispatch import Function, entry_points
from fastdeploy_ops._library import declarations
from fastdeploy_ops._releases import RELEASES, entry_name

Form = dict[str, Any]
_VERSIONS = ("earlier", "2.3", "2.5", "2.6", "later")
_VARIABLE = "FASTDEPLOY_OPS_UPSTREAM_VERSION"
_ATTRIBUTE_VALUES: dict[str, Any] = {"bool": int, "int": int, "float": int | float, "str": str}
_chosen: str | None = None


def set_upstream_version(version: Literal["earlier", "2.3", "2.5", "2.6", "later"]) -> str:
    """Choose the meaning of the calls that look the same in several FastDeploy releases.

    The default is FASTDEPLOY_OPS_UPSTREAM_VERSION, or else "2.3". Returns the choice that held before.
    """
    global _chosen
    previous = _version()
    _chosen = _checked("set_upstream_version: argument 'version'", version)
    _forms_taking.cache_clear()
    return previous


def _checked(source: str, version: str) -> str:
    if version not in _VERSIONS:
        raise ValueError(f"{source}: expected one of {', '.join(map(repr, _VERSIONS))}, got {version!r}")
    return version


def explicit_version() -> str | None:
    given = os.environ.get(_VARIABLE)
    return _chosen or (_checked(_VARIABLE, given) if given else None)


def _version() -> str:
    return explicit_version() or "2.3"


def shown_as(names: str) -> Callable[[Function], Function]:
    """Give a function of several forms the signature of its 2.3 form, for `help` and `inspect`."""

    def decorate(function: Function) -> Function:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names.split()])
        function.__signature__ = signature  # type: ignore[attr-defined]
        return function

    return decorate


def call_form(op: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if not keywords and len(forms := _forms_taking(op, len(arguments), False)) == 1:
        return getattr(entry_points(), forms[0]["entry"])(*arguments)
    form, values = choose_form(op, arguments, keywords)
    return getattr(entry_points(), form["entry"])(*values)


def choose_form(op: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Form, Sequence[Any]]:
    """Go by argument count, then keywords, then dtypes. Returns the form and its arguments in order."""
    forms = _forms_taking(op, len(arguments) + len(keywords), bool(keywords))
    if len(forms) == 1 and not keywords:
        return forms[0], arguments
    fitting = _fitting(forms, arguments, keywords)
    if not fitting:
        raise _no_such_call(forms_of(op), arguments, keywords)
    if len(fitting) == 1:
        return fitting[0]
    # The closest form, not only an exact one, so that its checks can name a wrong dtype.
    telling = _telling_positions(tuple(form["entry"] for form, _ in fitting), bool(keywords))
    return max(fitting, key=lambda fit: sum(_fits(fit[0]["params"][i], fit[1][i]) for i in telling))


def in_order(form: Form, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    """The arguments of a call that must mean this form."""
    if not (fitting := _fitting([form], arguments, keywords)):
        raise _no_such_call([form], arguments, keywords)
    return fitting[0][1]


def _fitting(
    forms: list[Form], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> list[tuple[Form, list[Any]]]:
    """The forms that take these names, each with the arguments in its order."""
    fitting = []
    for form in forms:
        names = names_of(form)[len(arguments) :]
        if len(arguments) <= len(form["params"]) and keywords.keys() == set(names):
            fitting.append((form, [*arguments, *(keywords[name] for name in names)]))
    return fitting


def _no_such_call(forms: list[Form], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> TypeError:
    signatures = " or ".join(dict.fromkeys(f"({', '.join(names_of(form))})" for form in forms))
    given = f"{len(arguments)} positional arguments and the keywords {sorted(keywords)}"
    return TypeError(f"{forms[0]['name']}: expected {signatures}, got {given}")


def label_of(form: Form) -> str:
    return str(form["entry"]).partition("__")[2]


def names_of(form: Form) -> list[str]:
    return [param["name"] for param in form["params"]]


def forms_of(op: str) -> list[Form]:
    return [form for form in declarations().values() if form["name"] == op]


def _precedence(form: Form) -> tuple[bool, ...]:
    """The form that the chosen release has comes first, then those of its version, then those of none."""
    version = _version()
    is_listed = form["entry"] == entry_name(form["name"], RELEASES.get(version, {}).get(form["name"], "-"))
    return not is_listed, form["version"] != ("later" if version == "2.6" else version), bool(form["version"])


@functools.cache
def _forms_taking(op: str, count: int, has_keywords: bool) -> list[Form]:
    """Of the forms that a call cannot tell apart, only the first is left."""
    forms = [form for form in forms_of(op) if len(form["params"]) == count]
    forms.sort(key=_precedence)
    if has_keywords:
        return forms
    return [
        form
        for i, form in enumerate(forms)
        if all(_telling_positions((form["entry"], rival["entry"]), False) for rival in forms[:i])
    ]


@functools.cache
def _telling_positions(entries: tuple[str, ...], by_name: bool) -> list[int]:
    """Up to three positions at which the forms differ, so that one wrong dtype is outvoted."""
    columns = zip(*(declarations()[entry]["params"] for entry in entries), strict=True)
    looks = (
        {(p["dtype"], by_name and p["name"]) for p in params if p["kind"] != "ignored"} for params in columns
    )
    return [i for i, seen in enumerate(looks) if len(seen) > 1][:3]


def _fits(param: Mapping[str, Any], value: Any) -> bool:
    if not param["dtype"]:
        return isinstance(value, _ATTRIBUTE_VALUES[param["kind"]])
    if not hasattr(value, "dtype"):
        return value is None and param["optional"]
    return _dtype_name(value.dtype) in param["dtype"].replace(",", " ").split()


@functools.cache
def _dtype_name(dtype: Any) -> str:
    name = str(convert_dtype(dtype))
    return "bfloat16" if name == "uint16" else name
