"""An op of ours in the place of FastDeploy's, which still serves the calls that ours cannot."""

from collections.abc import Callable
from typing import Any

import paddle

from fastdeploy_ops._dispatch import entry_points, op
from fastdeploy_ops._drop_in.installed import standing_in_for
from fastdeploy_ops._drop_in.meaning import Meaning
from fastdeploy_ops._drop_in.report import Tally
from fastdeploy_ops._drop_in.upstream import PLAN_OP
from fastdeploy_ops._forms import in_order
from fastdeploy_ops._library import library

# An op raises these only before it writes anything.
_REFUSALS = (TypeError, ValueError)


def passing_back(
    name: str, theirs: Callable[..., Any], ours: Callable[..., Any], tally: Tally, is_strict: bool
) -> Callable[..., Any]:
    def serve(*arguments: Any, **keywords: Any) -> Any:
        try:
            result = ours(*arguments, **keywords)
        except _REFUSALS as error:
            if is_strict:
                raise
            tally.pass_back(name, error)
        else:
            tally.served += 1
            return result
        return theirs(*arguments, **keywords)

    return serve


def swapped(meaning: Meaning, tally: Tally, is_strict: bool) -> Callable[..., Any]:
    ours: Callable[..., Any] | None = None
    tally.form = meaning.form["entry"] if meaning.form else None

    def swap(*arguments: Any, **keywords: Any) -> Any:
        if ours is None or keywords:
            return serve_slowly(arguments, keywords)
        try:
            result = ours(*arguments)
        except _REFUSALS:
            # The eager entry point also refuses the values of a static graph.
            pass
        else:
            tally.served += 1
            return result
        return serve_slowly(arguments, keywords)

    def serve_slowly(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        nonlocal ours
        if ours is None and not meaning.left_because:
            meaning.settle_for([*arguments, *keywords.values()])
        if (form := meaning.form) is None:
            if meaning.left_because and not tally.left_alone:
                tally.leave_alone(meaning.op, meaning.left_because)
            tally.delegate("left alone" if meaning.left_because else "not probed yet")
            return meaning.theirs(*arguments, **keywords)
        tally.form = form["entry"]
        if paddle.in_dynamic_mode():
            ours = getattr(library(), form["entry"])
        elif meaning.op == PLAN_OP:
            # FastDeploy keeps it out of CUDA graphs by its registered name, which ours lacks.
            tally.delegate("static graph")
            return meaning.theirs(*arguments, **keywords)
        return serve(*arguments, **keywords)

    def call_form(*arguments: Any, **keywords: Any) -> Any:
        assert meaning.form
        return getattr(entry_points(), meaning.form["entry"])(*in_order(meaning.form, arguments, keywords))

    serve = passing_back(meaning.op, meaning.theirs, call_form, tally, is_strict)
    return op(standing_in_for(meaning.theirs, swap, meaning.op))
