import json
import re
import shutil
import tracemalloc
from functools import partial
from unittest import mock

import numpy as np
import paddle
from huggingface_hub.utils import filter_repo_objects
from safetensors.numpy import load_file, save_file

from fastdeploy_ops.engine import LLM, CheckpointError
from fastdeploy_ops.engine._loading import checkpoint
from fastdeploy_ops.engine._loading import transformers as loading
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import FIXTURES, EngineCase
from unittests.support.places import gpu_only

CUSTOM_CODE = {"AutoModelForCausalLM": "modeling.Model"}
LINEAR = {"rope_type": "linear", "factor": 2.0}
TRAINED = {"original_max_position_embeddings": 128}


class TestCheckpoints(EngineCase):
    def setUp(self):
        super().setUp()
        self.reset()

    def reset(self):
        self.config = tiny.COMMON | tiny.CONFIGS["qwen3"]
        self.weights = tiny.weights_of(self.config)
        tiny.write_checkpoint(self.folder, "qwen3")

    def assert_transformers_logits(self, llm, name="qwen3", tolerance=None):
        tolerance = tolerance or (0.02 if self.on_gpu else 2e-4)
        expected = np.load(FIXTURES / "transformers_tiny.npz")[name]
        np.testing.assert_allclose(llm.logits(tiny.TOKENS)[tiny.KEPT_ROWS], expected, atol=tolerance, rtol=0)

    def assert_named(self, *words, call=None):
        with self.assertRaisesRegex(CheckpointError, ".*".join(map(re.escape, words))):
            (call or (lambda: self.load(self.folder)))()
        self.reset()

    def test_logits_match_transformers(self):
        for name, config in tiny.CONFIGS.items():
            with self.subTest(name):
                if self.on_gpu and tiny.head_size_of(tiny.COMMON | config) not in (64, 128):
                    self.assert_named("heads of 64 or 128", "runs on the CPU", call=partial(self.tiny, name))
                else:
                    self.assert_transformers_logits(self.tiny(name), name)

    @gpu_only
    def test_bfloat16_logits_match_transformers(self):
        for name in ("qwen3", "qwen3_bias"):
            self.assert_transformers_logits(self.tiny(name, dtype="bfloat16"), name, tolerance=0.16)

    def test_mistakes_in_the_experts_settings_are_named(self):
        for name, changes, *words in (
            ("qwen3_moe", {"num_experts_per_tok": 7}, "num_experts_per_tok", "at most the 6 experts"),
            ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers", "a list"),
            ("qwen3_moe", {"use_sliding_window": True, "max_window_layers": 2}, "use_sliding_window"),
            ("ernie4_5_moe", {"moe_layer_start_index": 0}, "lack model.layers.0.mlp.gate.weight"),
            ("ernie4_5_moe", {"moe_norm_min": 0.9}, "moe_norm_min", "at most"),
            ("ernie4_5_moe", {"moe_layer_end_index": -2}, "moe_layer_end_index", "-1 or more"),
        ):
            self.assert_named(*words, call=partial(self.tiny, name, changes=changes))

    def test_experts_decode_as_they_prefill(self):
        """On a GPU, the decode steps are replayed from graphs."""
        for name in ("qwen3_moe", "ernie4_5_moe"):
            llm, prompts = self.tiny(name), [tiny.TOKENS[:count] for count in (9, 40, 70)]
            for prompt, reply in zip(
                prompts, llm.generate(prompts, max_new_tokens=12, end_tokens=[]), strict=True
            ):
                logits = llm.logits(prompt + reply.tokens[:-1])[len(prompt) - 1 :]
                leads = logits.max(1) - logits[range(12), reply.tokens]
                self.assertLessEqual(leads.max(), 0.04 if self.on_gpu else 1e-4)

    def test_an_mtp_layer_is_skipped(self):
        tiny.write_checkpoint(self.folder, "ernie4_5_moe")
        weights = load_file(self.folder / "model.safetensors") | {
            "model.mtp_block.0.weight": np.ones(2, "float32")
        }
        save_file(weights, self.folder / "model.safetensors")
        self.assert_transformers_logits(self.load(self.folder), "ernie4_5_moe")

    @gpu_only
    def test_the_dtype_follows_the_checkpoint(self):
        for stored, expected in (("float16", paddle.float16), ("float32", paddle.bfloat16)):
            llm = self.tiny(changes={"torch_dtype": stored}, dtype=None)
            self.assertEqual(llm.info.output_weights[0].dtype, expected)

    def test_shards_of_several_dtypes(self):
        (self.folder / "model.safetensors").unlink()
        shards = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(self.weights)}
        for file, dtype in (("part-0.safetensors", "float32"), ("part-1.safetensors", "float16")):
            held = {name: self.weights[name].astype(dtype) for name in shards if shards[name] == file}
            save_file(held, self.folder / file)
        index = self.write("model.safetensors.index.json", json.dumps({"weight_map": shards}))
        self.assert_transformers_logits(self.load(str(self.folder)))
        (self.folder / "part-1.safetensors").unlink()
        self.assert_named("part-1.safetensors is missing")
        for broken in ({"weights": 1}, {"weight_map": {"a": "../model.safetensors"}}):
            (self.folder / "model.safetensors").unlink()
            index.write_text(json.dumps(broken))
            self.assert_named("index.json has no usable weight_map")

    def test_a_whole_file_wins_over_a_stale_index(self):
        stale = {"weight_map": dict.fromkeys(self.weights, "model-00001-of-00002.safetensors")}
        self.write("model.safetensors.index.json", json.dumps(stale))
        self.assert_transformers_logits(self.load(self.folder))
        zeros = {name: np.zeros_like(weight) for name, weight in self.weights.items()}
        save_file(zeros, self.folder / "model-00001-of-00002.safetensors")
        self.assert_transformers_logits(self.load(self.folder))

    def write_shards(self, shards, shard_of):
        (self.folder / "model.safetensors").unlink()
        for name, weights in shards.items():
            save_file(weights, self.folder / name)
        self.write("model.safetensors.index.json", json.dumps({"weight_map": shard_of}))

    def test_the_index_decides_between_copies_of_a_tensor(self):
        head = {"lm_head.weight": self.weights["lm_head.weight"]}
        stale = {"lm_head.weight": np.zeros_like(head["lm_head.weight"])}
        for body, last in (("a.safetensors", "b.safetensors"), ("b.safetensors", "a.safetensors")):
            self.reset()
            shard_of = dict.fromkeys(self.weights, body) | {"lm_head.weight": last}
            self.write_shards({body: self.weights | stale, last: head}, shard_of)
            self.assert_transformers_logits(self.load(self.folder))
            save_file({}, self.folder / last)
            self.assert_named(body, "lm_head.weight, which may be stale")

    def test_a_tied_head_must_be_where_the_index_says(self):
        body = {name: weight for name, weight in self.weights.items() if name != "lm_head.weight"}
        for stored, indexed, words in (
            (self.weights, body, "may be stale"),
            (body, self.weights, "lack lm_head"),
        ):
            self.write("config.json", json.dumps(self.config | {"tie_word_embeddings": True}))
            self.write_shards({"a.safetensors": stored}, dict.fromkeys(indexed, "a.safetensors"))
            self.assert_named(words)

    def test_the_config_may_name_the_weights(self):
        (self.folder / "model.safetensors").rename(self.folder / "tuned.safetensors")
        save_file(
            {name: 0 * weight for name, weight in self.weights.items()}, self.folder / "model.safetensors"
        )
        self.write("config.json", json.dumps(self.config | {"transformers_weights": "tuned.safetensors"}))
        self.assert_transformers_logits(self.load(self.folder))

    def test_a_scaling_keeps_the_base_beside_it(self):
        yarn, base = tiny.CONFIGS["qwen2_yarn"]["rope_scaling"], {"rope_type": "default", "rope_theta": 1e6}
        for scaling in (yarn, {"rope_type": "linear", "factor": 2.0}, {"rope_type": "default"}):
            beside, inside, usual = (
                self.tiny(changes=changes).info.frequencies.tolist()
                for changes in (
                    {"rope_parameters": base, "rope_scaling": scaling},
                    {"rope_parameters": {"rope_theta": 1e6} | scaling},
                    {"rope_parameters": None, "rope_scaling": scaling},
                )
            )
            self.assertEqual(beside, inside)
            self.assertNotEqual(beside, usual)

    def test_attention_that_is_not_full_is_refused_in_every_family(self):
        for name in ("llama3", "ernie4_5", "ernie4_5_moe"):
            for setting in ("sliding_window", "attention_chunk_size"):
                changes = {"head_dim": 64, setting: 511}
                self.assert_named(setting, "512 positions", call=partial(self.tiny, name, changes))
        for name in ("llama3", "qwen2", "qwen3_moe", "ernie4_5"):
            self.assert_named(
                "is_causal", call=partial(self.tiny, name, {"head_dim": 64, "is_causal": False})
            )
        changes = {"use_sliding_window": True, "layer_types": ["full_attention"] * 2}
        self.assert_named("use_sliding_window", call=partial(self.tiny, "qwen3_moe", changes))

    def test_a_byte_level_tokenizer_that_names_llamas_class_keeps_its_spaces(self):
        tiny.write_checkpoint(self.folder, "llama3", {"head_dim": 64})
        self.write("tokenizer_config.json", json.dumps({"tokenizer_class": "LlamaTokenizerFast"}))
        self.assertEqual(self.load(self.folder).encode("a b"), [97, 32, 98])
        # Releases before 5.22 take the class at its word.
        transformers = loading._transformers()

        def as_stated(folder, **_):
            return transformers.LlamaTokenizer.from_pretrained(folder)

        with mock.patch.object(transformers.AutoTokenizer, "from_pretrained", as_stated):
            self.assert_named("tokenizer_class", "would lose the spaces", "5.22 or later")

    def test_named_templates_are_fetched_and_digested(self):
        named, local = "additional_chat_templates/tool_use.jinja", self.folder / "local"
        files = [path.name for path in self.folder.iterdir()] + [named, "onnx/config.json"]

        def download(_, allow_patterns, ignore_patterns, **__):
            for name in filter_repo_objects(
                files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
            ):
                (local / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.folder / name, local / name)
            return str(local)

        digests = set()
        for template in ("one", "two"):
            self.write(named, template)
            with mock.patch.object(checkpoint, "snapshot_download", download):
                fetched = checkpoint.Checkpoint("owner/model")
            self.assertEqual(fetched.templates(), {"tool_use": template})
            digests.add(fetched.settings_digest())
        self.assertEqual(len(digests), 2)

    def test_tied_weights_stored_only_as_the_head(self):
        tiny.write_checkpoint(self.folder, "ernie4_5")
        weights = load_file(self.folder / "model.safetensors")
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
        save_file(weights, self.folder / "model.safetensors")
        self.assert_transformers_logits(self.load(self.folder), "ernie4_5")

    def test_other_spellings_of_a_config(self):
        llama3 = tiny.CONFIGS["llama3"]["rope_scaling"]
        for name, changes in (
            ("qwen3", {"rope_scaling": {}}),
            ("qwen3", {"architectures": [], "is_causal": True, "sliding_window": 8}),
            ("qwen3_moe", {"use_sliding_window": False, "sliding_window": 8}),
            ("llama3", {"architectures": ["LLaMAForCausalLM"], "sliding_window": 512}),
            ("llama3", {"architectures": ["MistralForCausalLM"]}),
            ("llama3", {"layer_types": ["full_attention"] * 2, "sliding_window": 8}),
            ("ernie4_5", {"architectures": ["Ernie4_5_ForCausalLM"], "auto_map": CUSTOM_CODE}),
            ("qwen3", {"rope_scaling": None, "layer_types": None, "pad_token_id": None}),
            ("qwen3", {"rope_parameters": None, "rope_theta": 50_000}),
            ("qwen3", {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0}),
            ("qwen3", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}),
            (
                "qwen3",
                {"use_cache": "yes", "torch_dtype": "auto", "initializer_range": 1, "eos_token_id": []},
            ),
            ("qwen3", {"layer_types": ["full_attention"] * 5, "use_return_dict": True, "attention_bias": 0}),
            ("qwen3_moe", {"use_sliding_window": True, "sliding_window": None, "norm_topk_prob": 1}),
            (
                "qwen2_yarn",
                {"rope_scaling": {"type": "yarn", "factor": 4, "attention_factor": None}} | TRAINED,
            ),
            ("llama3", {"rope_scaling": llama3 | {"original_max_position_embeddings": 256}} | TRAINED),
        ):
            if not self.on_gpu or name.startswith("qwen3"):
                with self.subTest(changes):
                    self.assert_transformers_logits(self.tiny(name, changes), name)

    def test_heads_need_not_divide_the_width(self):
        llm = self.tiny("llama3", {"head_dim": 64, "num_attention_heads": 10})
        self.assertEqual(llm.logits([1, 2]).shape, (2, tiny.VOCAB))

    def test_the_checkpoints_code_never_runs(self):
        self.write("own.py", f"open({str(self.folder / 'ran')!r}, 'w')")
        classes = {"AutoConfig": "own.Config", "AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]}
        self.write("config.json", json.dumps(self.config | {"auto_map": classes}))
        self.write("tokenizer_config.json", json.dumps({"auto_map": classes, "tokenizer_class": "Tokenizer"}))
        self.assertEqual(self.load(self.folder).encode("ab"), [97, 98])
        self.assertFalse((self.folder / "ran").exists())

    def test_a_revision_reaches_the_hub(self):
        with mock.patch.object(checkpoint, "snapshot_download", return_value=str(self.folder)) as download:
            self.assert_transformers_logits(self.load("owner/model", revision="v2"))
        # The later files come from the commit that the first call found.
        revisions = [call.kwargs["revision"] for call in download.call_args_list]
        self.assertEqual((revisions[0], {*revisions[1:]}), ("v2", {self.folder.name}))
        with self.assertRaisesRegex(ValueError, "'revision': expected None, since .* is a folder"):
            self.load(self.folder, revision="v2")

    def test_files_saved_on_windows(self):
        expected = self.load(self.folder).answer("A context.", "Why?", max_new_tokens=8)
        self.write("chat_template.jinja", tiny.TEMPLATE + "\n")
        self.write(
            "tokenizer_config.json", json.dumps({"bos_token": "<s>", "chat_template": "unused"}, indent=1)
        )
        for path in (*self.folder.glob("*.json"), self.folder / "chat_template.jinja"):
            path.write_text(path.read_text() + "\n" * (path.suffix == ".json"), "utf-8-sig", newline="\r\n")
        self.assertEqual(self.load(self.folder).answer("A context.", "Why?", max_new_tokens=8), expected)

    def test_unsupported_settings_are_named(self):
        for changes, *words in (
            ({"model_type": "gpt2"}, "model_type", "'llama'", "got 'gpt2'"),
            ({"model_type": None}, "model_type"),
            ({"architectures": ["Qwen3ForSequenceClassification"]}, "architectures", "Sequence"),
            ({"architectures": ["OtherForCausalLM"], "auto_map": CUSTOM_CODE}, "architectures", "Other"),
            ({"per_layer_config": {"1": {"sliding_window": 8}}}, "per_layer_config"),
            ({"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
            ({"transformers_weights": "../model.safetensors"}, "transformers_weights"),
            ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "rope_parameters", "all layers"),
            ({"rope_scaling": LINEAR, "rope_theta": 1e6}, "rope_theta", "50000.0 of rope_parameters"),
            ({"rope_scaling": LINEAR, "rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary"),
            ({"hidden_act": "gelu"}, "hidden_act", "gelu"),
            ({"quantization_config": {"bits": 4}}, "quantization_config"),
            ({"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
            ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
            ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling", "dynamic"),
            ({"rope_scaling": {"type": "linear"}}, "rope_scaling", "factor"),
            ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
            ({"num_key_value_heads": 3}, "num_key_value_heads", "divisor"),
            ({"hidden_size": "48"}, "hidden_size", "positive integer"),
            ({"eos_token_id": "</s>"}, "eos_token_id"),
            ({"intermediate_size": 81}, "gate_proj.weight", "[81, 48]", "got BF16 [80, 48]"),
            ({"num_hidden_layers": 10**9}, "num_hidden_layers", "at most 10,000"),
            ({"num_hidden_layers": 3}, "lack model.layers.2."),
            ({"num_hidden_layers": 1}, "no place for the weight model.layers.1."),
        ):
            with self.subTest(changes):
                self.write("config.json", json.dumps(self.config | changes))
                self.assert_named(*words)

    def test_damaged_files_are_named(self):
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            path = self.folder / name
            for content in (path.read_bytes()[:-9], b"", b"[1]", b"\xff\x00\xfe"):
                with self.subTest(name=name, content=content[:9]):
                    path.write_bytes(content)
                    self.assert_named(name)
        for name in ("config.json", "model.safetensors"):
            (self.folder / name).unlink()
            self.assert_named(name)
        self.write("tokenizer.json", '{"model": 3}')
        self.assert_named("tokenizer.json")

    def test_bad_weights_are_named(self):
        for value, words in ((np.full(48, np.nan, "float32"), "not finite"), (np.ones(48, "int8"), "got I8")):
            save_file(self.weights | {"model.norm.weight": value}, self.folder / "model.safetensors")
            self.assert_named("model.norm.weight", words)

    def test_loading_holds_only_a_piece_of_a_tensor(self):
        rows = 700_000
        tiny.write_checkpoint(self.folder, "qwen3", {"vocab_size": rows, "tie_word_embeddings": True})
        embeddings = np.resize(self.weights["model.embed_tokens.weight"], (rows, 48))
        del self.weights["lm_head.weight"]
        save_file(self.weights | {"model.embed_tokens.weight": embeddings}, self.folder / "model.safetensors")
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        llm = self.load(self.folder)
        self.assertLess(tracemalloc.get_traced_memory()[1], 1.5 * embeddings.nbytes)
        # The vocabulary repeats, through all the pieces.
        logits = llm.logits([1, 2, 3])
        np.testing.assert_allclose(logits[:, tiny.VOCAB :], logits[:, : -tiny.VOCAB], atol=1e-2)

    def test_a_missing_model_is_named(self):
        self.assert_named("absent/x/y' is not a folder", call=lambda: LLM(self.folder / "absent/x/y"))

    def test_token_ids_need_no_tokenizer(self):
        expected = self.load(self.folder).generate([[1, 2, 3]], max_new_tokens=5)[0]
        (self.folder / "tokenizer.json").unlink()
        llm = self.load(self.folder)
        self.assertEqual(llm.generate([[1, 2, 3]], max_new_tokens=5)[0].tokens, expected.tokens)
        self.assert_named("tokenizer.json is missing", call=lambda: llm.generate("text"))
        self.assert_named("tokenizer.json is missing", call=lambda: llm.generate([[1]], stop="text"))

    def test_a_bad_template_stops_only_chats(self):
        self.write("chat_template.jinja", "{% if %}")
        llm = self.load(self.folder)
        self.assertEqual(len(llm.generate("text", max_new_tokens=2)[0].tokens), 2)
        self.assert_named("chat template", call=lambda: llm.answer("text"))

    def test_a_stored_truncation_does_not_cut_prompts(self):
        cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
        self.write("tokenizer.json", json.dumps(tiny.byte_tokenizer() | {"truncation": cut}))
        self.assertEqual(self.load(self.folder).generate("0123456789", max_new_tokens=1)[0].prompt_tokens, 10)
