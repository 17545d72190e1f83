"""`needle` must tell apart presses that differ in anything, and know an unchanged one in another process."""

import contextlib
import io
import sys
import threading
import types
from unittest import mock

from fastdeploy_ops import presses as p
from fastdeploy_ops._needle.trials import trials
from fastdeploy_ops.presses._naming import NAMES
from unittests.support.processes import ProcessCase

# Each entry of CASES is a press that depends on N in one way.
SOURCE = """
import abc, collections, dataclasses, enum, functools, logging, re, typing
import numpy as np, paddle
import helper
from fastdeploy_ops import presses as p

LOG = logging.getLogger("mine")
SCALE = N

@dataclasses.dataclass
class Holder(p.ScorerPress):
    held: object = None

    def score(self, layer):
        LOG.debug("%s", layer)
        return paddle.abs(layer.values).sum(-1)

def linear():
    layer = paddle.nn.Linear(50, 50)
    weight = np.ones((50, 50), "float32")
    weight[25, 25] = N
    layer.weight.set_value(weight)
    return layer

def long_array(dtype):
    return np.r_[np.zeros(2000), N, np.zeros(2000)].astype(dtype)

def closure(n):
    return lambda x: x * n

def default(x, n=N): return x * n
def keyword_default(x, *, n=N): return x * n
def reads_global(xs): return [x * SCALE for x in xs]
def recursive(x): return x and recursive(x - 1) * SCALE

def imports_late(x):
    from helper import scale
    return scale(x)

class Slotted:
    __slots__ = "__hidden", "unset"
    def __init__(self, n): self.__hidden = n

class SlottedPress(Holder):
    __slots__ = ("n",)

class Forgetful:
    def __init__(self, n): self.n = n
    def __getstate__(self): return {}
    def get(self): return self.n

class WithAttribute(Holder, abc.ABC):
    n = N

class Inherits(WithAttribute): pass

class WithProperty(Holder):
    n = property(lambda self: SCALE)

class WithCachedProperty(Holder):
    n = functools.cached_property(lambda self: SCALE)

class WithCall(Holder):
    def __call__(self): return SCALE

class WithStaticMethod(Holder):
    @staticmethod
    @paddle.no_grad()
    def n(): return SCALE

class Pair(typing.NamedTuple):
    n: int

Mode = enum.Enum("Mode", "A B")

def with_attribute(press, name, value):
    setattr(press, name, value)
    return press

def cycle():
    press = Holder()
    press.held = [press, {"n": N}]
    return press

CASES = {
    "layer": Holder(held=paddle.nn.Sequential(linear(), paddle.nn.GELU())),
    "layer's setting": Holder(held=paddle.nn.LeakyReLU(N / 4)),
    "tensor": Holder(held=paddle.to_tensor(long_array("float32")).astype("bfloat16")),
    "dtype": Holder(held=[paddle.CPUPlace(), [paddle.float16, paddle.float32][N - 1]]),
    "array in an object": Holder(held=collections.deque([long_array("float32")])),
    "array of objects": Holder(held=long_array(object)),
    "array's dtype": Holder(held=np.zeros(4, ["int32", "float32"][N - 1])),
    "generator of numbers": Holder(held=np.random.default_rng(N)),
    "nesting": Holder(held=[[[1], 2], [[1, 2]]][N - 1]),
    "set": Holder(held={"a", "b", "c", "d", closure(N)}),
    "pattern": Holder(held=re.compile("a" * 999 + str(N))),
    "enum": Holder(held=Mode(N)),
    "named tuple": Holder(held=Pair(N)),
    "library function": Holder(held=[np.abs, np.negative][N - 1]),
    "partial": Holder(held=functools.partial(np.multiply, long_array("float32"))),
    "lambda": Holder(held=[lambda x: x + 1, lambda x: x - 1][N - 1]),
    "closure": Holder(held=closure(N)),
    "default": Holder(held=default),
    "keyword default": Holder(held=keyword_default),
    "global": Holder(held=reads_global),
    "cached function": Holder(held=functools.cache(recursive)),
    "helper's function": Holder(held=lambda x: helper.scale(x)),
    "helper": Holder(held=helper),
    "late import": Holder(held=imports_late),
    "slots": Holder(held=Slotted(N)),
    "press's slots": with_attribute(SlottedPress(), "n", N),
    "private attribute": with_attribute(Holder(), "_n", N),
    "bound method": Holder(held=Forgetful(N).get),
    "class attribute": Inherits(),
    "property": WithProperty(),
    "cached property": WithCachedProperty(),
    "special method": WithCall(),
    "decorated method": WithStaticMethod(),
    "nested press": p.ComposedPress([p.ChunkPress(Holder(0.5, held=linear()))]),
    "cycle": cycle(),
}
"""
HELPER = """
FACTOR = N
def scale(x): return x * FACTOR
"""
PRINT_TRIALS = """
from fastdeploy_ops._needle.trials import trials
for name, press in CASES.items():
    trial = trials([press], [0.5], None)[1]
    print("case", name, trial.name, trial.variant, sep="|")
"""


class TestIdentity(ProcessCase):
    def identities(self, n):
        helper, mine = types.ModuleType("helper"), types.ModuleType("mine")
        helper.N = mine.N = n
        with mock.patch.dict(sys.modules, helper=helper, mine=mine):
            exec(HELPER, vars(helper))
            exec(SOURCE, vars(mine))
            del helper.N, mine.N
            found = {name: trials([press], [0.5], None)[1] for name, press in mine.CASES.items()}
        return {name: (trial.name, trial.variant) for name, trial in found.items()}

    def test_any_difference_changes_the_variant(self):
        first, again, other = map(self.identities, (1, 1, 2))
        self.assertEqual([name for name in first if first[name] != again[name]], [])
        self.assertEqual([name for name in first if first[name][1] == other[name][1]], [])

    def test_another_process_agrees(self):
        self.write("helper.py", f"N = 1\n{HELPER}")
        script = self.write("mine.py", f"N = 1\n{SOURCE}{PRINT_TRIALS}")
        first, second = (
            [
                line
                for line in self.python(script, PYTHONHASHSEED=seed).splitlines()
                if line.startswith("case")
            ]
            for seed in "12"
        )
        self.assertEqual((len(first), first), (35, second))

    def test_every_built_in_press_is_known_again(self):
        needs_arguments = []
        for name in NAMES:
            try:
                pair = [getattr(p, f"{name}Press")() for _ in range(2)]
            except TypeError:
                needs_arguments.append(name)
                continue
            self.assertEqual(len(trials(pair, [0.5], None)), 2, name)
        self.assertLess(len(needs_arguments), len(NAMES) / 2)

    def test_what_cannot_be_read_is_never_merged_or_known_again(self):
        for held in (threading.Lock(), (n for n in range(3)), lambda name: globals()[name]):
            press = p.KnormPress()
            press.held = held
            with contextlib.redirect_stderr(io.StringIO()) as notes:
                found = trials([press, press], [0.5], None)[1:] + trials([press], [0.5], None)[1:]
            self.assertEqual(len({trial.variant for trial in found}), 3)
            self.assertIn("cannot tell if Knorm (2) has changed", notes.getvalue())

    def test_labels_never_collide(self):
        presses = [type("none", (p.KnormPress,), {"n": n})() for n in (1, 2, 2, 3)]
        labels = [trial.label for trial in trials(presses, [0.5], None)]
        self.assertEqual(labels, ["none", "none (2)", "none (3)", "none (4)"])
