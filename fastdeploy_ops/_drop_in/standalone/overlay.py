"""An overlay is a module with some names changed, for one importer alone."""

from types import ModuleType
from typing import Any


class Overlay:
    def __init__(self, module: ModuleType, **changes: Any) -> None:
        vars(self).update(changes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
