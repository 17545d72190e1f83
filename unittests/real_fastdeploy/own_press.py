"""A server imports this scorer as it would a user's."""

from fastdeploy_ops import presses


class OfEveryInput(presses.ScorerPress):
    def score(self, layer):
        return layer.queries().mean(1)[:, :, 1] + layer.keys[:, :, 0] + layer.hidden[:, 0]
