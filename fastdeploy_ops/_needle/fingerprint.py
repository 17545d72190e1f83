"""A press's fingerprint covers all the data and code that it reaches, and is the same in every process."""

import copyreg
import dis
import functools
import hashlib
import inspect
import pickle
import sys
import weakref
from collections import ChainMap
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import paddle

from fastdeploy_ops._needle.packages import release_of
from fastdeploy_ops.presses import Press
from fastdeploy_ops.presses._data import Data

_SCALARS = (type(None), bool, int, float, complex, str, type(...))
_HEAP_TYPE = 1 << 9  # This is Py_TPFLAGS_HEAPTYPE.
# A press notes its latest request's ratio, and Paddle numbers its layers in the order of their creation.
_PRESS_BOOKKEEPING = {"_latest"}
_LAYER_BOOKKEEPING = {"_full_name", "_helper", "_built", "_op_recorder"}
# Like `import_module` and `sys.modules`, these built-ins reach code by a name that only running shows.
_DYNAMIC_LOOKUPS = {"eval", "exec", "globals", "__import__"}
_CODE_FIELDS = (
    "co_code",
    "co_consts",
    "co_names",
    "co_varnames",
    "co_freevars",
    "co_flags",
    "co_argcount",
    "co_posonlyargcount",
    "co_kwonlyargcount",
    "co_exceptiontable",
)


class NoFingerprint(Exception):
    """The press reaches something whose state cannot be read, such as a lock or a generator."""


def fingerprint(press: Press) -> str:
    """Presses with equal fingerprints act alike, unless files or the environment steer them as they run."""
    try:
        return _Hasher(ChainMap(), set()).digest_of(press).hex()[:16]
    except Exception as error:  # A user's `__reduce__` or module can raise anything.
        raise NoFingerprint(str(error)) from error


class _Hasher:
    def __init__(self, seen: ChainMap[int, tuple[int, Any]], press_packages: set[str]) -> None:
        self._hash = hashlib.sha256()
        # Each object's id gives its number, and the object, which stays alive so that no other gets the id.
        self._seen, self._count = seen, 0
        # A package that defines a press is read as the user's code, even if it is installed.
        self._press_packages = press_packages

    def digest_of(self, value: Any) -> bytes:
        self._add(value)
        return self._hash.digest()

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind is bytes:
            self._write("bytes", value)
        elif kind in _SCALARS:
            self._write("scalar", ascii(value).encode())
        elif id(value) in self._seen:
            self._write("again", b"%d" % self._seen[id(value)][0])
        else:
            # Whether equal constants are one object depends on how their module was loaded.
            if kind not in (tuple, frozenset, CodeType):
                self._seen[id(value)] = self._count, value
                self._count += 1
            parts = self._parts(value)
            self._write("parts", b"%d" % len(parts))
            for part in parts:
                self._add(part)

    def _write(self, tag: str, content: bytes) -> None:
        self._hash.update(f"{tag} {len(content)} ".encode())
        self._hash.update(content)

    def _parts(self, value: Any) -> list[Any]:
        """Return the values that together describe `value`."""
        kind = type(value)
        if kind in (tuple, list):
            return [kind.__name__, *value]
        if kind in (dict, MappingProxyType):
            return ["dict", *value.items()]
        if kind in (set, frozenset):
            return ["set", *sorted(map(self._digest_apart, value))]
        if isinstance(value, ModuleType):
            return self._module_parts(value)
        if name := self._library_name(value):
            return ["library", *name]
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, CodeType):
            return ["code", sys.version_info[:2], *(getattr(value, name, None) for name in _CODE_FIELDS)]
        if isinstance(value, Data):
            return ["data", *sorted(value.arrays.items())]
        if isinstance(value, paddle.Tensor):
            return ["tensor", value.dtype, value.numpy()]
        if (
            isinstance(value, paddle.dtype | paddle.base.core.Place)
            or value is sys.stdout
            or value is sys.stderr
        ):
            return ["named", str(getattr(value, "name", value))]
        if (wrapped := _wrapped_by(value)) is not None:
            return [kind, *wrapped]
        return self._instance_parts(value)

    def _digest_apart(self, member: Any) -> bytes:
        """A set's order differs between processes, so no member's digest may depend on the others."""
        hasher = _Hasher(self._seen.new_child(), set(self._press_packages))
        hasher._count = self._count
        return hasher.digest_of(member)

    def _release(self, module: Any) -> str | None:
        """Return what identifies a library's module, or None for one of the user's."""
        package = str(module).partition(".")[0]
        return None if package in self._press_packages else release_of(package)

    def _library_name(self, value: Any) -> tuple[str, str, str] | None:
        """Return the name of a function or class that a library exports."""
        if not callable(value):
            return None
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if not isinstance(module, str) or not isinstance(name, str):
            return None
        if isinstance(value, type) and issubclass(value, Press) and not module.startswith("fastdeploy_ops."):
            self._press_packages.add(module.partition(".")[0])
        release = self._release(module)
        if release is None:
            return None
        exported: Any = sys.modules.get(module)
        for attribute in name.split("."):
            exported = getattr(exported, attribute, None)
        # Types that are written in C cannot change, and many are not exported.
        is_fixed_type = isinstance(value, type) and module == "builtins" and not value.__flags__ & _HEAP_TYPE
        return (module, name, release) if exported is value or is_fixed_type else None

    def _module_parts(self, module: ModuleType) -> list[Any]:
        if (release := self._release(module.__name__)) is not None:
            return ["library", module.__name__, release]
        return ["module", *_members(vars(module))]

    def _class_parts(self, kind: type) -> list[Any]:
        return ["class", kind.__name__, type(kind), kind.__bases__, *_members(vars(kind))]

    def _function_parts(self, function: FunctionType) -> list[Any]:
        parts = ["function", function.__code__, function.__defaults__, function.__kwdefaults__]
        parts += [function.__closure__, vars(function)]
        module = function.__globals__.get("__name__", "")
        release = self._release(module)
        if release is not None and function.__globals__ is vars(sys.modules.get(module, object)):
            return [*parts, module, release]
        return [*parts, *self._globals_used(function.__code__, function.__globals__)]

    def _globals_used(self, code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
        """Yield the globals that the code reads and the modules that it imports, in its order."""
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            is_dynamic = step.argval == "import_module" or (is_global and step.argval in _DYNAMIC_LOOKUPS)
            if is_dynamic or (step.argval == "modules" and steps[index - 1].argval == "sys"):
                raise TypeError(f"{code.co_name} uses {step.argval}")
            if is_global and step.argval in namespace:
                yield step.argval, self._narrowed(namespace[step.argval], steps, index + 1)
            elif step.opname == "IMPORT_NAME":
                level, names = steps[index - 2].argval, steps[index - 1].argval
                try:
                    yield __import__(step.argval, namespace, None, names, level)
                except ImportError:
                    yield None
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from self._globals_used(constant, namespace)

    def _narrowed(self, value: Any, steps: list[dis.Instruction], index: int) -> Any:
        """Follow `helper.name`, so that the rest of a user's module does not count."""
        while (
            isinstance(value, ModuleType)
            and self._release(value.__name__) is None
            and steps[index].opname in ("LOAD_ATTR", "LOAD_METHOD")
            and steps[index].argval in vars(value)
        ):
            value = vars(value)[steps[index].argval]
            index += 1
        return value

    def _instance_parts(self, value: Any) -> list[Any]:
        """Pickle's protocol shows the state of objects that are written in C, or raises."""
        kind = type(value)
        reducer = copyreg.dispatch_table.get(kind)
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            # The object is a global, which pickle refuses if its name does not lead to it.
            if self._release(getattr(value, "__module__", kind.__module__)) is None:
                raise TypeError(f"cannot read the state of {reduced}")
            return [kind, pickle.dumps(value, 4)]
        rebuild, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        parts = [kind, rebuild, arguments, tuple(items or ()), tuple(pairs or ())]
        if isinstance(value, Press):
            return [*parts, *_attributes(value, _PRESS_BOOKKEEPING)]
        if isinstance(value, paddle.nn.Layer):
            return [*parts, *_attributes(value, _LAYER_BOOKKEEPING)]
        if self._release(kind.__module__) is None:
            # A user's `__getstate__` may leave out what matters here.
            parts += _attributes(value, set())
        return [*parts, state]


def _wrapped_by(value: Any) -> list[Any] | None:
    """Return the contents of a wrapper that pickle refuses, or knows only by its name."""
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, functools._lru_cache_wrapper):
        return [value.__wrapped__]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, CellType):
        try:
            return [value.cell_contents]
        except ValueError:  # The variable has no value yet.
            return []
    return None


def _members(namespace: Any) -> list[tuple[str, Any]]:
    """Return a class's or module's members, without the records and caches that Python keeps there."""
    return [
        (name, member)
        for name, member in sorted(namespace.items())
        if name != "_abc_impl" and (not (name.startswith("__") and name.endswith("__")) or _is_method(member))
    ]


def _is_method(member: Any) -> bool:
    return callable(member) or isinstance(member, classmethod | property | functools.partialmethod)


def _attributes(value: Any, ignored: set[str]) -> list[tuple[str, Any]]:
    """Return what an object holds in its `__dict__` and its `__slots__`."""
    found = sorted(getattr(value, "__dict__", {}).items())
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items():
            if "__slots__" in vars(kind) and inspect.ismemberdescriptor(slot) and hasattr(value, name):
                found.append((name, slot.__get__(value)))
    return [(name, attribute) for name, attribute in found if name not in ignored]
