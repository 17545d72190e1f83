"""These tests run `convert`. Our engine runs both checkpoints, as a Llama and as a Qwen2."""

import contextlib
import io
import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from fastdeploy_ops.__main__ import main
from fastdeploy_ops.engine import LLM
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import EngineCase


class TestConvert(EngineCase):
    has_gpu_twins = False

    def llama(self, name="llama", **changes):
        folder = tiny.write_checkpoint(self.folder / name, "llama3")
        config = tiny.COMMON | {"model_type": "llama", "hidden_size": 128, "num_attention_heads": 2}
        config |= {"num_key_value_heads": 1} | changes
        save_file(tiny.weights_of(config), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def convert(self, source, target="qwen2"):
        with contextlib.redirect_stdout(io.StringIO()):
            main(["convert", str(source), str(self.folder / target)])
        return self.folder / target

    def assert_same_model(self, source, target):
        self.assertEqual(json.loads((target / "config.json").read_text())["model_type"], "qwen2")
        logits = (LLM(folder).logits(tiny.TOKENS[:40]) for folder in (source, target))
        np.testing.assert_allclose(*logits, atol=1e-5)

    def test_the_logits_stay_the_same(self):
        for number, changes in enumerate(
            (
                {"tie_word_embeddings": True},
                {"tie_word_embeddings": False},
                {"rope_parameters": {"rope_type": "default", "rope_theta": 321.0}},
            )
        ):
            source = self.llama(f"llama{number}", **changes)
            target = self.convert(source, f"new/qwen{number}")
            self.assert_same_model(source, target)
            self.assertIn("lm_head.weight", load_file(target / "model.safetensors"))

    def test_shards(self):
        source = self.llama()
        weights = load_file(source / "model.safetensors")
        (source / "model.safetensors").unlink()
        files = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(weights)}
        for file in set(files.values()):
            save_file({name: weights[name] for name in weights if files[name] == file}, source / file)
        (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        self.assert_same_model(source, self.convert(source))

        name = next(name for name in files if files[name] == "model-0.safetensors")
        later = source / "model-1.safetensors"
        save_file(load_file(later) | {name: weights[name] + 1}, later)
        self.assert_same_model(self.folder / "qwen2", self.convert(source, "stale"))

    def test_named_chat_templates_are_copied(self):
        source, name = self.llama(), "additional_chat_templates/tool_use.jinja"
        self.write(f"llama/{name}", "{{ tools }}")
        self.assertEqual((self.convert(source) / name).read_text(), "{{ tools }}")

    def test_what_qwen2_cannot_express_is_refused_and_nothing_is_written(self):
        for changes, pattern in (
            ({"model_type": "qwen3"}, "'model_type': expected 'llama', got 'qwen3'"),
            ({"mlp_bias": True}, "'mlp_bias'"),
            ({"head_dim": 8}, "'head_dim'"),
            ({"is_causal": False}, "'is_causal'"),
            ({"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "linear"}}, "'linear'"),
            ({"rope_scaling": {"rope_type": "llama3"}}, "'rope_type': expected 'default', got 'llama3'"),
        ):
            source = self.llama(**changes)
            self.assertRaisesRegex(SystemExit, pattern, self.convert, source)
            shutil.rmtree(source)
        source = self.llama()
        (source / "model.safetensors").write_bytes(b"cut short")
        self.assertRaisesRegex(
            SystemExit, "model.safetensors: expected a safetensors file", self.convert, source
        )
        self.assertEqual([path.name for path in self.folder.iterdir()], ["llama"])
        self.assertRaisesRegex(SystemExit, "'folder': expected a new or empty", self.convert, source, "llama")
