"""These are the presses of NVIDIA's kvpress. They compress a paged KV cache, and free real blocks."""

from fastdeploy_ops.presses._blocks import BlockPress, ChunkKVPress
from fastdeploy_ops.presses._calibrated import (
    DuoAttentionPress,
    ExpectedAttentionStatsPress,
    KVzapPress,
    LUKVPress,
    QFilterPress,
)
from fastdeploy_ops.presses._compactor import CompactorPress, LeverageScorePress, NonCausalAttnPress
from fastdeploy_ops.presses._composed import ComposedPress, PrefillDecodingPress
from fastdeploy_ops.presses._context import Context, ModelInfo
from fastdeploy_ops.presses._critical import CriticalAdaKVPress, CriticalKVPress
from fastdeploy_ops.presses._decoding import CAMPress, CompressionRatioDecodingPress, DecodingPress
from fastdeploy_ops.presses._expected import CapPress, ExpectedAttentionPress
from fastdeploy_ops.presses._history import Inputs
from fastdeploy_ops.presses._keys import (
    CURPress,
    KeyDiffPress,
    KnormPress,
    LagKVPress,
    RandomPress,
    StreamingLLMPress,
)
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._merging import MergingPress
from fastdeploy_ops.presses._observed import FinchPress, ObservedAttentionPress
from fastdeploy_ops.presses._press import Press
from fastdeploy_ops.presses._replayed import KVComposePress, KVzipPress
from fastdeploy_ops.presses._scorer import ScorerPress
from fastdeploy_ops.presses._threshold import DMSPress
from fastdeploy_ops.presses._trained import FastKVzipPress, RestoreKVPress
from fastdeploy_ops.presses._window import PyramidKVPress, SimLayerKVPress, SnapKVPress, ThinKPress, TOVAPress
from fastdeploy_ops.presses._wrappers import (
    AdaKVPress,
    ChunkPress,
    KeyRerotationPress,
    PerLayerCompressionPress,
)

__all__ = [
    "AdaKVPress",
    "BlockPress",
    "CAMPress",
    "CURPress",
    "CapPress",
    "ChunkKVPress",
    "ChunkPress",
    "CompactorPress",
    "ComposedPress",
    "CompressionRatioDecodingPress",
    "Context",
    "CriticalAdaKVPress",
    "CriticalKVPress",
    "DMSPress",
    "DecodingPress",
    "DuoAttentionPress",
    "ExpectedAttentionPress",
    "ExpectedAttentionStatsPress",
    "FastKVzipPress",
    "FinchPress",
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
    "MergingPress",
    "ModelInfo",
    "NonCausalAttnPress",
    "ObservedAttentionPress",
    "PerLayerCompressionPress",
    "PrefillDecodingPress",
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
