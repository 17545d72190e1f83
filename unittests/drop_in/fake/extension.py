"""This module makes a release's ops, as its build shows them to Python."""

import functools
import inspect

from fastdeploy_ops._upstream.manifest import manifest
from fastdeploy_ops._upstream.records import RECORDS
from unittests.drop_in.fake.behaviours import behaviour_of

STATIC = "static_op_"


def with_names(function, names):
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    function.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return function


class Bound:
    """Like a function of pybind11's, a bound op has no signature but the first line of its docstring."""

    def __init__(self, op, names, function):
        self.__name__, self.function = op, function
        self.__doc__ = f"{op}({', '.join(f'{name}: object' for name in names)}) -> object\n\nA fake op."

    @property
    def __signature__(self):
        raise ValueError(f"no signature found for builtin {self.__name__}")

    def __call__(self, *arguments, **keywords):
        return self.function(*arguments, **keywords)


def _in_order(op, signature, arguments, keywords):
    later = signature.parameters[len(arguments) :]
    if keywords and signature.bound == "by position":
        raise TypeError(f"{op}(): incompatible function arguments")
    values = [*arguments, *(keywords[name] for name in later if name in keywords)]
    missing = len(signature.parameters) - len(values)
    if keywords.keys() - set(later) or not 0 <= missing <= signature.defaults:
        raise TypeError(f"{op}(): incompatible function arguments")
    return values


def _eager(op, signature, release):
    def call(*arguments, **keywords):
        if op not in RECORDS or release not in RECORDS[op].labels:
            raise NotImplementedError(f"The fake extension has only the name of {op}.")
        record, values = RECORDS[op], _in_order(op, signature, arguments, keywords)
        form = record.form(record.labels[release])
        values += [record.defaults[name] for name in form.parameters[len(values) :]]
        results = behaviour_of(form)(*values)
        # Any further result of a registration is an argument that it writes.
        count = len(results) if signature.results is None else signature.results
        results = [*results, *values][:count]
        return results[0] if count == 1 else results or None

    return call


def extension_of(release):
    """Return the members of the compiled module: Paddle's registered ops, and pybind11's functions."""
    members = {}
    for op, signature in manifest(release).items():
        if signature.registered:
            members[STATIC + op] = with_names(_eager(op, signature, release), signature.registered)
        if signature.bound:
            unnamed = [f"arg{position}" for position in range(len(signature.parameters))]
            names = signature.parameters if signature.bound == "by name" else unnamed
            members[op] = Bound(op, names, _eager(op, signature, release))
    return members


def ops_of(release):
    """Return the ops as FastDeploy joins them: an eager call is bound, but shows the registered names."""
    members = extension_of(release)
    for name, registered in list(members.items()):
        if name.startswith(STATIC):
            op = name.removeprefix(STATIC)
            members[op] = _joined(members[op], registered) if op in members else registered
    return members


def _joined(bound, registered):
    @functools.wraps(registered)
    def call(*arguments, **keywords):
        return bound(*arguments, **keywords)

    return call
