"""The recordings of FastDeploy's steps must still fit our ops. Nothing here is timed."""

from benchmarks.steps import recording
from benchmarks.steps.__main__ import logits_distance, replays_of
from benchmarks.steps.weights import Weights
from fastdeploy_ops._library import declarations
from unittests.support.places import PlaceCase, real_device_only


class TestRecordedSteps(PlaceCase):
    cards = ()

    def test_every_recorded_call_has_its_ops_arguments(self):
        steps = [
            step
            for model in recording.models()
            for sides in recording.load(model).values()
            for step in sides.values()
        ]
        self.assertEqual(len(steps), 26)
        for call in (call for step in steps for call in step.calls):
            if not call.name.startswith(("paddle.", "machete_mm", "qk_rmsnorm_fused")):
                self.assertEqual(len(call.arguments), len(declarations()[call.name]["params"]), call.name)

    @real_device_only
    def test_both_sides_give_the_same_logits_and_a_further_layer_changes_them(self):
        steps, weights = recording.load("Qwen3-0.6B-bf16")["1"], Weights()
        for step in steps.values():
            step.layers = 3
            for buffer in step.buffers.values():
                # One request uses only the first blocks.
                if buffer.name.startswith("caches"):
                    buffer.shape[0] = 32
        three = replays_of(steps, None, weights)
        self.assertLess(logits_distance(three), 0.01)
        steps[recording.OURS].layers = 2
        three[1]()
        self.assertGreater(logits_distance(three), 0.05)
