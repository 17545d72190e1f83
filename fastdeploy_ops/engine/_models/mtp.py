"""ERNIE 4.5's layer for multi-token prediction (MTP), which shares the model's embeddings, norm and head."""

from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._arrays import Array
from fastdeploy_ops.engine._models.layers import Linear, ResidualStream, RmsNorm, all_rows
from fastdeploy_ops.engine._models.reader import Reader
from fastdeploy_ops.engine._models.transformer import Attend, Layer, Model, join_layers, run_layers

PROJECTION = "model.mtp_linear_proj.0"
_BLOCK = "model.mtp_block.0"


class Mtp:
    """From a token's hidden state and the next token, it predicts the token after that."""

    def __init__(self, model: Model, reader: Reader) -> None:
        self.config, self.embeddings, self._norm, self._head = (
            model.config,
            model.embeddings,
            model.norm,
            model.head,
        )
        width, epsilon = model.config.width, model.config.epsilon
        self._input_norms = [
            RmsNorm(reader, f"model.mtp_{x}_norm.0", width, epsilon) for x in ("emb", "hidden")
        ]
        self._projection = Linear.read(reader, 2 * width, {PROJECTION: width}, f"{PROJECTION}.bias" in reader)
        self.layers = [Layer(model.config, reader, _BLOCK, reader.has_matrix(f"{_BLOCK}.mlp.gate"))]
        join_layers(self.layers)

    def qkv(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        [layer] = self.layers
        return self._joined(tokens, hidden).project(layer.attention_norm, layer.qkv)

    def predict(self, tokens: Tensor, hidden: Tensor, attend: Attend) -> tuple[Tensor, Tensor]:
        """Return the logits, and the hidden states from which it can predict once more."""
        stream = self._joined(tokens, hidden)
        run_layers(self.layers, stream, attend, all_rows)
        normed = stream.normalized(self._norm)
        return self._head(normed), normed

    def _joined(self, tokens: Tensor, hidden: Tensor) -> ResidualStream:
        rows, width = hidden.shape
        both = Array.empty((rows, 2, width), hidden.place, hidden.dtype)
        halves = ops.embedding_lookup(tokens, self.embeddings), hidden
        for index, (half, norm) in enumerate(zip(halves, self._input_norms, strict=True)):
            both[:, index] = Array.of(ops.rms_norm(half, norm.weight, norm.epsilon)[0])
        return ResidualStream(self._projection(both.reshape(rows, 2 * width).tensor()))
