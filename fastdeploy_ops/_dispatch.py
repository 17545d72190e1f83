"""Sends a call to the op's eager entry point, or to its registered op while a static graph is built."""

import functools
import itertools
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, TypeVar

import paddle
from paddle.base.layer_helper import LayerHelper

from fastdeploy_ops._library import declarations, library_with

Function = TypeVar("Function", bound=Callable[..., Any])
Named = dict[str, Any]
_ATTRIBUTE_TYPES: dict[str, type] = {"bool": bool, "int": int, "float": float, "str": str}


def op(function: Function) -> Function:
    """Tell `paddle.jit.to_static` to call `function` as it is, not to trace into it."""
    marker = getattr(paddle.jit, "marker", None)
    mark = getattr(marker, "unified", paddle.jit.not_to_static)
    mark(function)
    return function


class _EntryPoints:
    """Finds each op on first use, which is when its family gets built."""

    def __init__(self, find: Callable[[str], Callable[..., Any]]) -> None:
        self._find = find

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(self, name, function := self._find(name))
        return function


def _find_registered(name: str) -> Callable[..., Any]:
    return functools.partial(_append_to_graph, declarations()[name])


def registered_arguments(declaration: dict[str, Any], arguments: Iterable[Any]) -> tuple[Named, Named, Named]:
    """Sort a call's arguments into the registered op's inputs, attributes and in-place outputs."""
    inputs: Named = {}
    attributes: Named = {}
    written: Named = {}
    for param, value in zip(declaration["params"], arguments, strict=True):
        suffix = "@OPTIONAL" if param["optional"] else ""
        if not param["dtype"]:
            attributes[param["name"]] = _ATTRIBUTE_TYPES[param["kind"]](value)
            continue
        if param["number"]:
            number, value = (value, None) if isinstance(value, Real) else (param["number_when_none"], value)
            attributes[f"{param['name']}_number"] = _ATTRIBUTE_TYPES[param["number"]](number)
        inputs[param["name"] + suffix] = value
        if param["aliased"]:
            written[f"{param['name']}_out{suffix}"] = value
    return inputs, attributes, written


def _append_to_graph(declaration: dict[str, Any], *arguments: Any) -> Any:
    """Return what an eager call returns or, in place of None, the tensors that the op writes."""
    name = declaration["registered_name"]
    inputs, attributes, written = registered_arguments(declaration, arguments)
    if paddle.framework.in_pir_mode():
        run = paddle._C_ops._run_custom_op  # type: ignore[attr-defined]
        outputs = run(name, *inputs.values(), *attributes.values())
    else:
        if any(result["has_strides"] for result in declaration["results"]) and attributes.get("padded", True):
            raise ValueError(
                f"{declaration['name']}: expected an eager call or Paddle 3's static graphs, got a static "
                "graph of the older kind, which drops the strides of the scales"
            )
        helper = LayerHelper(name)
        named = {
            result["name"]: helper.create_variable(stop_gradient=True) for result in declaration["results"]
        }
        named |= written
        helper.append_op(type=name, inputs=_given(inputs), outputs=_given(named), attrs=attributes)
        outputs = list(named.values())
    returned = [param["returned"] for param in declaration["params"] if param["aliased"]]
    if declaration["results"]:
        given = {name for name, value in attributes.items() if value}
        given |= {name.removesuffix("@OPTIONAL") for name in _given(inputs)}
        outputs = [
            output if given.intersection(result["requested_by"]) or not result["requested_by"] else None
            for result, output in zip(declaration["results"], outputs, strict=False)
        ]
    elif any(returned):
        outputs = list(itertools.compress(outputs, returned))
    return outputs[0] if len(outputs) == 1 else outputs


def _given(variables: dict[str, Any]) -> dict[str, Any]:
    return {name: variable for name, variable in variables.items() if variable is not None}


_eager = _EntryPoints(lambda name: getattr(library_with(name), name))
_registered = _EntryPoints(_find_registered)


def entry_points() -> _EntryPoints:
    return _eager if paddle.in_dynamic_mode() else _registered
