import numpy as np

import fastdeploy_ops as ops
from unittests.support import moe
from unittests.support.float8 import assert_near
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, assert_same_bits, f32, i32

TABLES = "expert_id_to_ep_rank_array", "expert_in_rank_num_list", "tokens_per_expert_stats_list"


def replicas_of(
    ids, expert_id_to_ep_rank_array, expert_in_rank_num_list, tokens_per_expert_stats_list, **most
):
    (count,) = most.values()
    np.add.at(tokens_per_expert_stats_list, ids.ravel(), 1)
    turns = np.arange(len(ids))[:, None] % expert_in_rank_num_list.clip(1, count)[ids]
    return expert_id_to_ep_rank_array.reshape(-1, count)[ids, turns].astype(np.int64)


class RoutingCase(OpCase):
    def assert_output(self, name, got, expected):
        if name in ("topk_weights", "scores", "sparse_scores"):
            return assert_near(got, expected, name)
        assert_same_bits(got, expected, name)

    def tables(self, experts):
        most = int(self.rng.integers(1, 4))
        return {
            "expert_id_to_ep_rank_array": i32(self.rng.permutation(experts * most).reshape(experts, most)),
            "expert_in_rank_num_list": i32(self.rng.integers(1, most + 1, experts)),
            "tokens_per_expert_stats_list": i32(self.rng.integers(0, 9, experts)),
            "redundant_ep_rank_num_plus_one": most,
        }


class TestMoeTopkSelect(RoutingCase, PlaceCase):
    op = staticmethod(ops.moe_topk_select)

    @staticmethod
    def reference(gating_logits, bias, moe_topk, apply_norm_weight, enable_softmax_top_k_fused, **tables):
        ids, weights = moe.chosen(
            moe.probabilities(gating_logits.reshape(-1, gating_logits.shape[-1])), bias, moe_topk
        )
        return replicas_of(ids, **tables) if tables else ids, moe.over_sums(
            weights
        ) if apply_norm_weight else weights

    def example(self, batch, experts=None):
        experts = experts or int(self.rng.choice([1, 6, 64, 128, 160, 256, 384]))
        logits = moe.spaced_logits(self.rng, batch, experts)
        return {
            "gating_logits": logits.reshape(2, -1, experts) if batch and batch % 4 == 0 else logits,
            "bias": moe.spaced_bias(self.rng, experts).reshape(*[1] * self.rng.integers(2), -1),
            "moe_topk": int(min(self.rng.choice([1, 2, 8, 40]), experts)),
            "apply_norm_weight": self.rng.random() < 0.5,
            "enable_softmax_top_k_fused": self.rng.random() < 0.5,
            **self.tables(experts),
        }

    def alone(self, logits, **changes):
        """Each expert is its only replica."""
        experts = np.shape(logits)[1]
        replica_tables = dict(
            zip(TABLES, (i32(range(experts))[:, None], i32([1] * experts), i32([0] * experts)), strict=True)
        )
        call = (
            self.example(1, experts)
            | replica_tables
            | {"redundant_ep_rank_num_plus_one": 1, "gating_logits": f32(logits)}
        )
        return self.check(call | {"bias": None, "moe_topk": 2, "apply_norm_weight": True} | changes)

    def test_the_bias_moves_the_choice_and_not_the_weights(self):
        outcome = self.alone(np.log([[0.5, 0.3, 0.2]]), bias=f32([0, 0, 0.4]))
        self.assertEqual(outcome["topk_ids"].tolist(), [[2, 0]])
        np.testing.assert_allclose(outcome["topk_weights"], [[2 / 7, 5 / 7]], 1e-6)
        self.assertEqual(self.alone([[0, 1, 2]], bias=f32([-5, -9, -7]))["topk_ids"].tolist(), [[0, 2]])

    def test_logits_that_are_not_finite(self):
        nan, inf = np.nan, np.inf
        outcome = self.alone([[nan, 1, 1], [nan] * 3, [-inf] * 3, [0, inf, inf], [nan, nan, 0]])
        self.assertEqual(outcome["topk_ids"].tolist(), [[1, 2], [0, 1], [0, 1], [1, 2], [2, 0]])
        self.assertEqual(outcome["topk_weights"].tolist(), [[0.5, 0.5], [0, 0], [0, 0], [0.5, 0.5], [1, 0]])

    def test_many_experts(self):
        for experts in (512, 513, 8192):
            self.check(self.example(5, experts) | {"moe_topk": 70})

    def test_limits_are_named(self):
        self.assert_refused(self.example(2, 6), "moe_topk", 7, "at most the 6 experts")
        self.assert_refused(
            self.example(2, 6) | {"bias": None},
            "gating_logits",
            np.ones((1, 8193), np.float32),
            "at most 8192",
        )


class TestMoeRedundantTopkSelect(TestMoeTopkSelect):
    op = staticmethod(ops.moe_redundant_topk_select)

    def test_short_tables_matter_only_where_fastdeploy_reads_them(self):
        call = self.example(3, 6) | {"apply_norm_weight": True, "enable_softmax_top_k_fused": False}
        for name in TABLES:
            self.assert_refused(call, name, call[name][:5], "6")
            tensors = self.tensors(call | {name: call[name][:5], "apply_norm_weight": False})
            plain = ops.moe_topk_select(
                tensors["gating_logits"], tensors["bias"], call["moe_topk"], False, False
            )
            assert_same_bits(self.op(**tensors)[0].numpy(), plain[0].numpy())


class TestNoauxTc(RoutingCase, PlaceCase):
    op = staticmethod(ops.noaux_tc)

    @staticmethod
    def reference(
        scores, scores_with_bias, n_group, topk_group, topk, routed_scaling_factor, renormalize=True, **tables
    ):
        biased = np.where(np.isfinite(scores_with_bias), scores_with_bias, -np.inf)
        size = scores.shape[1] // n_group
        of_groups = np.sort(biased.reshape(len(scores), n_group, size))[..., -2:].sum(2)
        groups, kept_scores = moe.chosen(of_groups, None, topk_group)
        is_kept = (np.arange(scores.shape[1])[:, None] // size == groups[:, None]).any(2)
        ids = moe.best(np.where(is_kept, biased, np.nan), topk)
        weights = np.take_along_axis(scores, ids, 1)
        weights = (
            weights
            / (weights.sum(1, keepdims=True) + f32(1e-20) if renormalize else 1)
            * f32(routed_scaling_factor)
        )
        sparse, fails = np.zeros_like(scores), kept_scores[:, -1] == -np.inf
        np.put_along_axis(sparse, ids, weights, 1)
        scores[~fails], ids[fails], weights[fails] = sparse[~fails], np.arange(topk), 1 / topk
        return scores, weights, replicas_of(ids, **tables) if tables else ids

    def example(self, batch):
        shapes = (
            (256, 8, 4, 8),
            (384, 1, 1, 8),
            (64, 4, 4, 40),
            (6, 6, 3, 2),
            (640, 40, 3, 7),
            (80, 40, 2, 3),
            (1, 1, 1, 1),
        )
        experts, groups, kept, count = self.rng.choice(shapes).tolist()
        scores = f32(self.rng.integers(1, 64, (batch, experts)) / 64)
        biased = scores + f32(self.rng.integers(0, 16, experts) / 64)
        spoiled = self.rng.random(biased.shape) < self.rng.choice([0, 0, 0.1, 0.98, 1], (batch, 1))
        biased[spoiled] = self.rng.choice([np.nan, np.inf, -np.inf], spoiled.sum())
        return {
            "scores": scores,
            "scores_with_bias": biased,
            "n_group": groups,
            "topk_group": kept,
            "topk": count,
            "renormalize": self.rng.random() < 0.5,
            "routed_scaling_factor": 2.5,
            **self.tables(experts),
        }

    def small(self):
        scores = {"scores": f32([[0.8, 0.1, 0.3, 0.1]]), "scores_with_bias": f32([[0.9, 0.1, 0.6, 0.5]])}
        return (
            self.example(1)
            | self.tables(4)
            | scores
            | {"n_group": 2, "topk_group": 1, "topk": 2, "renormalize": True}
        )

    def test_the_best_group_wins_over_the_best_expert(self):
        tensors = self.tensors(self.taken(self.small()))
        scores, weights, *_ = self.op(**tensors)
        self.assertEqual(scores.data_ptr(), tensors["scores"].data_ptr())
        np.testing.assert_allclose(scores.numpy(), [[0, 0, 1.875, 0.625]], 1e-6)
        np.testing.assert_allclose(weights.numpy(), [[1.875, 0.625]], 1e-6)

    def test_groups_that_do_not_fit_are_named(self):
        for name, value, expected in (
            ("n_group", 3, "a divisor"),
            ("topk_group", 3, "at most"),
            ("topk", 3, "kept groups"),
        ):
            self.assert_refused(self.small(), name, value, expected)


class TestNoauxTcRedundant(TestNoauxTc):
    op = staticmethod(ops.noaux_tc_redundant)

    def test_short_tables_are_named(self):
        for name in TABLES:
            self.assert_refused(call := self.small(), name, call[name][:3], "4")


class TestNoauxTcRedundantReturnsStats(TestNoauxTcRedundant):
    form = "returns_stats"
    cards = ()

    def reference(self, **arguments):
        return *super().reference(**arguments), arguments["tokens_per_expert_stats_list"]

    def assert_output(self, name, got, expected):
        super().assert_output(name, got.ravel() if name == "stats" else got, expected)

    def test_the_fourth_result_is_the_table_of_counts(self):
        tensors = self.tensors(self.draw(3))
        _, _, _, stats = self.op(**tensors)
        self.assertEqual(stats.data_ptr(), tensors["tokens_per_expert_stats_list"].data_ptr())


class TestMoeRouterLogits(OpCase, PlaceCase):
    op = staticmethod(ops.moe_router_logits)

    @staticmethod
    def reference(x, weight):
        return f32(x.astype(np.float64) @ weight.T)

    def assert_output(self, name, got, expected):
        assert_near(got, expected, name, absolute=1e-5 * (name == "logits"))

    def example(self, batch):
        width, experts = self.rng.choice([3, 64, 520]), self.rng.choice([1, 6, 130])
        x = self.rng.standard_normal((batch, width)).astype(self.rng.choice(FLOAT_DTYPES))
        return {"x": x, "weight": f32(self.rng.standard_normal((experts, width)) / width**0.5)}


class TestGroupedTopk(RoutingCase, PlaceCase):
    op = staticmethod(ops.grouped_topk)

    @staticmethod
    def reference(gating_output, e_score_correction_bias, **settings):
        scores = f32(1 / (1 + np.exp(-gating_output.astype(np.float64))))
        return TestNoauxTc.reference(scores, scores + e_score_correction_bias, **settings)

    def example(self, batch):
        experts, groups, kept, count = self.rng.choice(
            [(256, 8, 4, 8), (160, 1, 1, 8), (6, 3, 2, 2)]
        ).tolist()
        return {
            "gating_output": self.rng.standard_normal((batch, experts)).astype(self.rng.choice(FLOAT_DTYPES)),
            "e_score_correction_bias": f32(self.rng.random((1, experts))),
            "n_group": groups,
            "topk_group": kept,
            "topk": count,
            "renormalize": self.rng.random() < 0.5,
            "routed_scaling_factor": 2.5,
        }
