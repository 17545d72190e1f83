"""KV-cache compression on a paged cache: the presses of NVIDIA's kvpress, freeing real blocks."""

from fastdeploy_ops.presses._calibrated import (
    DuoAttentionPress,
    ExpectedAttentionStatsPress,
    KVzapPress,
    LUKVPress,
    QFilterPress,
)
from fastdeploy_ops.presses._compactor import CompactorPress, LeverageScorePress, NonCausalAttnPress
from fastdeploy_ops.presses._context import Context, Inputs, ModelInfo
from fastdeploy_ops.presses._decoding import DecodingPress
from fastdeploy_ops.presses._expected import CapPress, ExpectedAttentionPress
from fastdeploy_ops.presses._keys import (
    CURPress,
    KeyDiffPress,
    KnormPress,
    LagKVPress,
    RandomPress,
    StreamingLLMPress,
)
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._press import Press, ScorerPress
from fastdeploy_ops.presses._replayed import KVComposePress, KVzipPress
from fastdeploy_ops.presses._trained import FastKVzipPress, RestoreKVPress
from fastdeploy_ops.presses._window import PyramidKVPress, SimLayerKVPress, SnapKVPress, ThinKPress, TOVAPress
from fastdeploy_ops.presses._wrappers import (
    AdaKVPress,
    ChunkPress,
    ComposedPress,
    CriticalKVPress,
    KeyRerotationPress,
    PerLayerCompressionPress,
)

__all__ = [
    "AdaKVPress",
    "CURPress",
    "CapPress",
    "ChunkPress",
    "CompactorPress",
    "ComposedPress",
    "Context",
    "CriticalKVPress",
    "DecodingPress",
    "DuoAttentionPress",
    "ExpectedAttentionPress",
    "ExpectedAttentionStatsPress",
    "FastKVzipPress",
    "Inputs",
    "KVComposePress",
    "KVzapPress",
    "KVzipPress",
    "KeyDiffPress",
    "KeyRerotationPress",
    "KnormPress",
    "LUKVPress",
    "LagKVPress",
    "Layer",
    "LeverageScorePress",
    "ModelInfo",
    "NonCausalAttnPress",
    "PerLayerCompressionPress",
    "Press",
    "PyramidKVPress",
    "QFilterPress",
    "RandomPress",
    "RestoreKVPress",
    "ScorerPress",
    "SimLayerKVPress",
    "SnapKVPress",
    "StreamingLLMPress",
    "TOVAPress",
    "ThinKPress",
]
