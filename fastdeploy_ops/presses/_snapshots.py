"""Snapshots of a press keep a queued request's settings from changing under it."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from fastdeploy_ops.presses import _settings as settings

AnyPress = TypeVar("AnyPress", bound="Snapshottable")
_MISSING = object()


class Snapshottable:
    """This base of `Press` checks each setting as it is set, and takes snapshots."""

    def snapshot(self: AnyPress) -> AnyPress:
        """Return a press with the present settings, which later changes to this one do not reach.

        Inner presses are snapshots too, and data are shared. The result is the same object until something
        changes, so leave it as it is. Attributes that its hooks assign also appear on this press. A list,
        dict or array that a subclass adds is shared unless it holds presses, so hooks can record in it.
        """
        with _lock:
            return _snapshot(self, enclosing=())

    def __setattr__(self, name: str, value: Any) -> None:
        value = settings.checked(self, name, value)
        family = _families.get(id(self))
        if family is None or family.original() is self or settings.is_setting(self, name):
            super().__setattr__(name, value)
            return
        with _lock:
            previous = _attributes(self).get(name, _MISSING)
            super().__setattr__(name, value)
            # A property stores nothing under its name.
            if name in _attributes(self):
                family.record(name, previous, value)


@dataclass
class _Family:
    """A family is a user's press and its living snapshots. It keeps none of them alive."""

    original: Callable[[], Any]
    latest: Callable[[], Any] = lambda: None
    snapshots: weakref.WeakValueDictionary[int, Any] = field(default_factory=weakref.WeakValueDictionary)
    watchers: dict[int, weakref.ref[Any]] = field(default_factory=dict)

    def join(self, press: Snapshottable) -> None:
        self.watchers = {key: watcher for key, watcher in self.watchers.items() if watcher() is not None}
        # A callback in Python could be interrupted, and another press would then get this one's entry.
        self.watchers[id(press)] = weakref.ref(press, functools.partial(_families.pop, id(press)))
        _families[id(press)] = self

    def record(self, name: str, previous: Any, value: Any) -> None:
        """Show a hook's assignment on the user's press."""
        if (original := self.original()) is not None:
            object.__setattr__(original, name, value)
        # A counter must add up over all snapshots, but one taken with another value keeps that value.
        for snapshot in list(self.snapshots.values()):
            if _is_same(_attributes(snapshot).get(name, _MISSING), previous):
                object.__setattr__(snapshot, name, value)


# The key is a member's id, since dataclasses are unhashable. An attribute would get into copies and pickles.
_families: dict[int, _Family] = {}
_lock = threading.RLock()


class _Method(NamedTuple):
    """This stands for an attribute that is a method of the press which holds it."""

    function: Callable[..., Any]


def _snapshot(press: AnyPress, enclosing: tuple[int, ...]) -> AnyPress:
    if id(press) not in _families:
        _Family(weakref.ref(press)).join(press)
    family = _families[id(press)]
    if family.original() is not press or id(press) in enclosing:
        return press
    snapshot: AnyPress | None = family.latest()
    earlier = {} if snapshot is None else _attributes(snapshot)
    attributes = {
        name: _frozen(press, name, value, earlier.get(name), (*enclosing, id(press)))
        for name, value in _attributes(press).items()
    }
    if snapshot is not None and _is_same(tuple(earlier.items()), tuple(attributes.items())):
        return snapshot
    snapshot = object.__new__(type(press))
    for name, value in attributes.items():
        if isinstance(value, _Method):
            value = MethodType(value.function, snapshot)
        object.__setattr__(snapshot, name, value)
    family.join(snapshot)
    family.snapshots[id(snapshot)] = snapshot
    family.latest = weakref.ref(snapshot)
    return snapshot


def _frozen(press: Snapshottable, name: str, value: Any, earlier: Any, enclosing: tuple[int, ...]) -> Any:
    """Return what a snapshot holds in place of an attribute's value. The last one held `earlier`."""
    if isinstance(value, Snapshottable):
        return _snapshot(value, enclosing)
    if type(value) not in (list, tuple, dict):
        return value
    if not settings.is_setting(press, name) and not any(
        isinstance(item, Snapshottable) for _, item in _entries(value)
    ):
        return value
    entries = tuple(
        (key, _snapshot(item, enclosing) if isinstance(item, Snapshottable) else item)
        for key, item in _entries(value)
    )
    if type(earlier) is type(value) and _is_same(_entries(earlier), entries):
        return earlier
    copied = dict(entries) if type(value) is dict else type(value)(item for _, item in entries)
    # A list that was changed in place has not been checked yet.
    return settings.checked(press, name, copied)


def _entries(container: Any) -> tuple[tuple[Any, Any], ...]:
    return tuple(container.copy().items() if isinstance(container, dict) else enumerate(container))


def _attributes(press: Snapshottable) -> dict[str, Any]:
    attributes = vars(press).copy()
    kind: type = type(press)
    attributes |= {name: getattr(press, name) for name in _slots(kind) if hasattr(press, name)}
    for name, value in attributes.items():
        if isinstance(value, MethodType) and value.__self__ is press:
            attributes[name] = _Method(value.__func__)
    return attributes


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[str]:
    return [name for name, _ in inspect.getmembers(kind, inspect.ismemberdescriptor)]


def _is_same(first: Any, second: Any) -> bool:
    """Numbers, strings and tuples are compared by value, and what can change by identity."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return isinstance(first, int | float | str) and first == second
