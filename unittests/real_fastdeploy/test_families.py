"""FastDeploy 2.6 serves the other models of its guides standalone, and with its flash backends."""

from unittests.real_fastdeploy import servers
from unittests.real_fastdeploy.scenarios import CHUNK
from unittests.real_fastdeploy.test_serving import PrefixHits, ServerCase


class FamilyCase(ServerCase):
    releases = ("2.6",)

    def test_greedy_requests_of_many_lengths(self):
        self.judged("greedy")

    def test_logprobs(self):
        self.judged("logprobs")

    def test_a_long_prompt_goes_in_chunks(self):
        self.judged("chunks")
        self.assertTrue(any(cached for cached, _ in self.prefills("chunks")))


class TestDeepSeek(PrefixHits, FamilyCase):
    server = servers.DEEPSEEK
    serving = "multi_head_latent_attention", "prefill_mla_write_cache", "decode_mla_write_cache", "flash_attn"


class TestGlm(FamilyCase):
    server, serving = servers.GLM, ("append_attention", "moe_expert_ffn")


class TestFlashBackend(PrefixHits, FamilyCase):
    server = servers.FLASH
    serving = "gqa_rope_write_cache", "pre_cache_len_concat", "flash_attn", "merge_prefill_decode_output"


class TestUnifiedDecode(FamilyCase):
    server, serving = servers.UNIFIED, ("decoder_write_cache_with_rope", "decode_unified_attention")


class TestFlashMaskBackend(FamilyCase):
    server, serving = servers.FLASH_MASK, ("gqa_rope_write_cache", "flash_mask_attention")


class VisionCase(FamilyCase):
    def test_prompts_with_images(self):
        exchanges = self.judged("images")
        self.assertGreater(max(len(request["prompt"]) for request, _ in exchanges), CHUNK)
        (_, first), (_, second) = exchanges[:2]
        self.assertNotEqual(first["tokens"], second["tokens"], "They differ only in their pixels.")


class TestPaddleOcr(VisionCase):
    server, serving = servers.PADDLE_OCR, ("fused_neox_rope_embedding", "gelu_tanh", "flash_attn")


class TestErnieVl(VisionCase):
    server, serving = servers.ERNIE_VL, ("text_image_index_out", "text_image_gather_scatter", "flash_attn")
