"""One wrapper stands in FastDeploy's place, for an op, the norm or a sampler, in any mode."""

from collections.abc import Callable
from typing import Any, Protocol

from fastdeploy_ops._dispatch import op
from fastdeploy_ops._drop_in.meaning import is_in_graph
from fastdeploy_ops._drop_in.report import Mismatch, Tally
from fastdeploy_ops._drop_in.settings import Mode, Settings
from fastdeploy_ops._upstream.form import Function

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class DelegatedError(Exception):
    """The call is FastDeploy's from the start. The message is the reason that the report counts."""


class RefusedMidwayError(Exception):
    """Ours refused a call after work that must not run twice. `finish` has FastDeploy do the rest."""

    def __init__(self, refusal: Exception, finish: Callable[[], Any]) -> None:
        super().__init__(refusal)
        self.refusal, self.finish = refusal, finish


class Replacement(Protocol):
    """This is our side of one of FastDeploy's functions. Either method may raise `DelegatedError`.

    Attributes:
        theirs: FastDeploy's function. Standalone, an op has none.
        refusals: The errors that `serve` raises only before it has written anything.
    """

    theirs: Function | None
    tally: Tally
    refusals: tuple[type[Exception], ...]

    def serve(self, arguments: Arguments, keywords: Keywords) -> Any: ...

    def shadow(self, arguments: Arguments, keywords: Keywords) -> Callable[[Any], Mismatch | None]:
        """This runs before FastDeploy's function, and returns what judges its result."""


def wrap(replacement: Replacement, name: str, mode: Mode, settings: Settings) -> Function:
    if mode is Mode.SHADOW:
        function = _shadowing(replacement, settings.shadow_every)
    else:
        function = _serving(replacement, settings.is_strict)
    function.__name__ = function.__qualname__ = name
    if replacement.theirs:
        # `inspect.signature` then still gives FastDeploy's names.
        function.__wrapped__ = replacement.theirs  # type: ignore[attr-defined]
    return op(function)


def _serving(replacement: Replacement, is_strict: bool) -> Function:
    serve, theirs, tally = replacement.serve, replacement.theirs, replacement.tally

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            result = serve(arguments, keywords)
        except DelegatedError as reason:
            tally.delegate(str(reason))
        except RefusedMidwayError as midway:
            if is_strict:
                raise midway.refusal from None
            tally.pass_back(midway.refusal)
            return midway.finish()
        except replacement.refusals as refusal:
            if is_strict or theirs is None:
                raise
            tally.pass_back(refusal)
        else:
            tally.served += 1
            return result
        assert theirs
        return theirs(*arguments, **keywords)

    return call


def _shadowing(replacement: Replacement, every: int) -> Function:
    theirs, tally = replacement.theirs, replacement.tally
    assert theirs

    def call(*arguments: Any, **keywords: Any) -> Any:
        judge = None
        # A comparison waits for the GPU, which neither kind of graph allows.
        if (tally.calls + tally.skipped) % every or is_in_graph([*arguments, *keywords.values()]):
            tally.skipped += 1
        else:
            try:
                judge = replacement.shadow(arguments, keywords)
            except DelegatedError:
                tally.skipped += 1
            except Exception as error:  # Nothing of ours may disturb the server.
                tally.count_comparison(Mismatch.raised("ours", error))
        result = theirs(*arguments, **keywords)
        if judge:
            try:
                tally.count_comparison(judge(result))
            except Exception as error:
                tally.count_comparison(Mismatch.raised("the comparison", error))
        return result

    return call
