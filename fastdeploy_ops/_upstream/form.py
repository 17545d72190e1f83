"""A form is one signature and meaning of an op, and our function for it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastdeploy_ops._library import declaration_of, library

Function = Callable[..., Any]


def entry_name(op: str, label: str) -> str:
    return f"{op}__{label}" if label else op


@dataclass(frozen=True)
class Form:
    """An op's first form has an empty label. One that is written in Python has no declaration."""

    op: str
    label: str
    parameters: list[str]
    results: list[str]
    run: Function
    declaration: dict[str, Any] | None = None

    @property
    def entry(self) -> str:
        return entry_name(self.op, self.label)

    @classmethod
    def declared(cls, op: str, label: str) -> "Form":
        entry = entry_name(op, label)
        declaration = declaration_of(entry)
        parameters = [param["name"] for param in declaration["params"]]
        results = [result["name"] for result in declaration["results"]]
        return cls(op, label, parameters, results, getattr(library(), entry), declaration)

    @classmethod
    def in_python(cls, op: str, function: Function, results: list[str]) -> "Form":
        return cls(op, "", list(inspect.signature(function).parameters), results, function)
