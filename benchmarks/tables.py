"""Which results the docs' tables show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.support.inputs import BATCHES

GRAPH, EAGER, LIMIT = "ours, graph", "ours, eager", "bandwidth limit"


class Cell(NamedTuple):
    """Of several series, it shows the least."""

    case: str
    series: str | tuple[str, ...]
    column: int | str
    unit: float = 1


class Row(NamedTuple):
    label: str
    cells: Sequence[Cell]


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[object]
    rows: Sequence[Row]
    on_cpu: bool = False


# A label, a case, and perhaps a series other than GRAPH. Without a case, it is that of the line before.
Line = tuple[str, str] | tuple[str, str, str | tuple[str, ...]]


def by_batch(
    title: str, *lines: Line, batches: Sequence[int] = BATCHES, first: str = "B = ", on_cpu: bool = False
) -> Table:
    rows, case = [], ""
    for label, named, *series in lines:
        case = named or case
        rows.append(Row(label, [Cell(case, [*series, GRAPH][0], batch) for batch in batches]))
    return Table(title, [f"{first}{batches[0]}", *batches[1:]], rows, on_cpu)


def _seeded(settings: str, kind: str = "peaked", vocab: int = 151_936) -> str:
    return f"sample_tokens, {settings}, {kind}, V = {vocab}"


_COMMON, _JOINT = "top-k 50, top-p 0.9", "FlashInfer softmax, joint"
_FASTEST = (_JOINT, "FlashInfer softmax, radix", "FlashInfer from logits")
_VERIFY, _CHAIN = "verify_tokens, unfiltered, peaked, V = ", "FlashInfer softmax, chain"
_REJECTION, _PENALTIES = "rejection_top_p_sampling", "get_token_penalty_multi_scores"

_SAMPLING = {
    "seeded": by_batch(
        "From logits to tokens",
        ("`sample_tokens`, top-k 50, top-p 0.9", _seeded(_COMMON)),
        ("FlashInfer softmax and joint sampling", "", _JOINT),
        ("FlashInfer's fastest way", "", _FASTEST),
        ("Limit: one read", "", LIMIT),
        ("flat rows", _seeded(_COMMON, "flat")),
        ("bfloat16", f"sample_tokens, {_COMMON}, bfloat16"),
        ("with penalties from 4,608 tokens", _seeded("penalties")),
        ("top-p 0.9", _seeded("top-p 0.9")),
        ("FlashInfer softmax and top-p", "", "FlashInfer softmax, top-p"),
        ("top-p 0.9, flat rows", _seeded("top-p 0.9", "flat")),
        ("temperature alone", _seeded("temperature")),
        ("FlashInfer", "", "FlashInfer"),
        ("greedy", _seeded("greedy")),
        ("`verify_tokens`, 3 guesses", f"{_VERIFY}151936"),
        ("FlashInfer softmax and chain sampling", "", _CHAIN),
    ),
    "seeded, other settings": by_batch(
        "`sample_tokens`",
        *(
            (settings, f"sample_tokens, {settings}")
            for settings in (
                *(
                    "top-k 1000",
                    "top-k 1000, top-p 0.9",
                    "top-k 2048",
                    "top-k 5000",
                    "top-p 0.5",
                    "min-p 0.05",
                ),
                *(f"{_COMMON}, 5 logprobs", f"{_COMMON}, mask", f"{_COMMON}, mask, 5 logprobs"),
                *("top-p 0.9, 5 logprobs", "top-p 0.9, mask", "top-p 0.9, penalties"),
            )
        ),
    ),
    "seeded, short rows": by_batch(
        "V = 32,000",
        ("top-k 50, top-p 0.9", _seeded(_COMMON, vocab=32_000)),
        ("FlashInfer softmax and joint sampling", "", _JOINT),
        ("with penalties", _seeded("penalties", vocab=32_000)),
        ("top-p 0.9", _seeded("top-p 0.9", vocab=32_000)),
        ("FlashInfer softmax and top-p", "", "FlashInfer softmax, top-p"),
        ("top-p 0.9, flat rows", _seeded("top-p 0.9", "flat", 32_000)),
        ("`verify_tokens`", f"{_VERIFY}32000"),
        ("FlashInfer softmax and chain sampling", "", _CHAIN),
    ),
    "swap": by_batch(
        "Rows of logits",
        ("`Sampler`, 2.5", "Sampler, 2.5", EAGER),
        ("with a wait after each call", "", "ours, with a wait each"),
        (
            "`SpeculativeSampler`, 2.5, rule of candidates",
            "SpeculativeSampler, rule of candidates, 2.5",
            EAGER,
        ),
        ("exact rule", "SpeculativeSampler, exact rule, 2.5", EAGER),
        ("The GPU's part, from a graph: `Sampler`, 2.6", "Sampler, 2.6"),
        ("`SpeculativeSampler`, 2.6, rule of candidates", "SpeculativeSampler, rule of candidates, 2.6"),
        ("Limit: one read", "one read of the logits", LIMIT),
        ("All of a plain 2.5 step's calls of our ops", "a plain 2.5 step", EAGER),
        ("`set_value_by_flags_and_idx`, the smallest", "", "set_value_by_flags_and_idx"),
        ("The swap's wrapper, for each call", "", "the swap's wrapper"),
        batches=(2, 8, 32, 256),
        first="",
    ),
    "filters": by_batch(
        "From probabilities",
        (f"`{_REJECTION}`, top-p 0.9", f"{_REJECTION}, top-p 0.9, peaked"),
        ("FlashInfer", "", "FlashInfer"),
        ("top-p 0.9, flat rows", f"{_REJECTION}, top-p 0.9, flat"),
        ("with top-k 50", f"{_REJECTION}, {_COMMON}, peaked"),
        ("FlashInfer joint", "", "FlashInfer joint"),
        ("FlashInfer radix", "", "FlashInfer radix"),
        ("with top-k 1,000", f"{_REJECTION}, top-k 1000, top-p 0.9, peaked"),
        ("with top-k 50, flat rows", f"{_REJECTION}, {_COMMON}, flat"),
        ("`top_k_renorm_probs`, k = 50", "top_k_renorm_probs, k = 50, peaked"),
        ("FlashInfer", "", "FlashInfer"),
        ("flat rows", "top_k_renorm_probs, k = 50, flat"),
        ("k = 1,000", "top_k_renorm_probs, k = 1000, peaked"),
        ("`min_p_sampling`", "min_p_sampling, peaked"),
        ("Copy", "", "copy"),
        ("`top_p_candidates`, K = 5", "top_p_candidates, K = 5, peaked float32"),
        ("`torch.topk`", "", "torch.topk"),
        ("FlashInfer `top_k`", "", "FlashInfer top_k"),
        ("flat rows", "top_p_candidates, K = 5, flat float32"),
        ("rows in rising order", "top_p_candidates, K = 5, sorted float32"),
        ("all tied", "top_p_candidates, K = 5, tied float32"),
        ("bfloat16", "top_p_candidates, K = 5, peaked bfloat16"),
        ("K = 1,000", "top_p_candidates, K = 1000, peaked float32"),
        (f"`{_PENALTIES}`, 4,096 tokens", f"{_PENALTIES}, float32, pre_ids 4096 wide"),
        ("Copy", "", "copy"),
        ("bfloat16", f"{_PENALTIES}, bfloat16, pre_ids 4096 wide"),
        ("Copy", "", "copy"),
        ("float32, at temperature 1", f"{_PENALTIES}, float32, pre_ids 4096 wide, temperature 1"),
        ("and without penalties", f"{_PENALTIES}, float32, pre_ids 4096 wide, temperature 1, no penalty"),
    ),
}

_STEP = {
    "gathers": by_batch(
        "",
        ("`speculate_get_logits`", "speculate_get_logits, V = 151936"),
        ("eager", "", EAGER),
        ("FastDeploy, eager", "", "upstream, eager"),
        ("`speculate_get_target_logits`", "speculate_get_target_logits, V = 151936"),
        ("eager", "", EAGER),
        ("FastDeploy, eager", "", "upstream, eager"),
        ("Copy", "", "copy"),
        ("`rebuild_padding`, 16 B bfloat16 rows of 8,192", "rebuild_padding, 16 x B rows of 8192 bfloat16"),
        ("32 B rows of 4,096", "rebuild_padding, 32 x B rows of 4096 bfloat16"),
        (
            "`eagle_get_self_hidden_states`, 16 B rows of 8,192",
            "eagle_get_self_hidden_states, 16 x B slots, padded",
        ),
        ("Copy", "", "copy"),
        (
            "`eagle_get_hidden_states`, prefills of 32 rows of 8,192",
            "eagle_get_hidden_states, prefills of 32, padded",
        ),
        ("Copy", "", "copy"),
    ),
    "n-grams": by_batch(
        "",
        ("`ngram_match`, 512 tokens without a match", "ngram_match, 512 tokens of history, no match"),
        ("32,768 tokens", "ngram_match, 32768 tokens of history, no match"),
        ("One n-gram step, 3 guesses", "ngram_step, 3 guesses, temperature not 1"),
        ("Of that, penalties", "", f"speculate_{_PENALTIES}"),
        ("Of that, `top_p_candidates`", "", "top_p_candidates"),
        ("The step at temperature 1", "ngram_step, 3 guesses, temperature 1"),
    ),
}


def _decode(tokens: int) -> list[Line]:
    case = f"paged_attention, decode, {tokens} tokens"
    return [
        (f"Decode, {tokens:,} tokens", case),
        ("FlashInfer", "", "FlashInfer"),
        ("ragged", f"{case}, ragged"),
        ("with 3 guesses", f"paged_attention, 3 guesses, {tokens} tokens"),
        ("4-bit", f"{case}, 4-bit"),
    ]


def _prefill(label: str, op: str, series: str = GRAPH, cache: str = "") -> Row:
    sizes = (1, 4096), (8, 4096), (1, 32_768)
    return Row(
        label, [Cell(f"{op}, prefill, {tokens} tokens{cache}", series, batch) for batch, tokens in sizes]
    )


_APPEND, _MIXED = "append_attention, decode", "append_attention, a chunk of 2048 beside decoding, 4096 tokens"
_ATTENTION = {
    "paged decode": by_batch(
        "`paged_attention`",
        *_decode(4096),
        *_decode(32_768),
        ("`rope_and_cache`, decode", "rope_and_cache, decode"),
        (
            "A 32-layer step at 4,096 tokens, without products and norms",
            "decode_step, 32 layers, 4096 tokens",
        ),
        batches=BATCHES[:4],
    ),
    "append decode": by_batch(
        "`append_attention`, with rotation and the cache write",
        ("Decode, 4,096 tokens", f"{_APPEND}, 4096 tokens"),
        ("with 3 guesses", "append_attention, 3 guesses, 4096 tokens"),
        *(
            (f"`{kind}`", f"{_APPEND}, 4096 tokens, {kind}")
            for kind in ("cache_int8", "cache_fp8", "block_wise_fp8", "cache_int4_zp")
        ),
        ("Decode, 1,024 tokens", f"{_APPEND}, 1024 tokens"),
        ("A window of 1,024 in 32,768 tokens", f"{_APPEND}, a window of 1024 in 32768 tokens"),
        ("The host's time for an eager call", f"{_APPEND}, 64 tokens", EAGER),
        ("A chunk of 2,048 beside decoding slots, at 4,096 tokens", _MIXED),
        ("The chunk alone", "", "the chunk alone"),
        ("The decoding alone", "", "the decoding alone"),
    ),
    "prefill": Table(
        "Causal prefill",
        ("1 x 4,096", "8 x 4,096", "1 x 32,768"),
        [
            _prefill("`paged_attention`", "paged_attention"),
            _prefill("cuDNN, unpaged", "paged_attention", "cuDNN"),
            _prefill("PyTorch's FlashAttention, unpaged", "paged_attention", "PyTorch flash"),
            _prefill("`append_attention`", "append_attention"),
            _prefill("`cache_int8`", "append_attention", cache=", cache_int8"),
            _prefill("`cache_int4_zp`", "append_attention", cache=", cache_int4_zp"),
        ],
    ),
}


def _press(name: str) -> Row:
    ours, kernels = f"press.compress, {name}", f"compress, {name}, 32768 tokens"
    sources = (ours, EAGER), (ours, "host"), (kernels, GRAPH), (kernels, "PyTorch")
    return Row(name, [*(Cell(*source, 1) for source in sources), Cell(ours, "extra bytes", 1, 1e6)])


def _with_and_without(label: str, case: str, *series: str) -> Row:
    return Row(label, [Cell(case, one, 1, 1000) for one in series])


_PRESSES = (
    *("Knorm", "KeyDiff", "StreamingLLM", "SnapKV", "AdaKV(SnapKV)", "TOVA", "ExpectedAttention"),
    *(
        "KVzap, MLP",
        "KVzap, linear",
        "Compactor",
        "CUR",
        "ThinK",
        "Finch",
        "LagKV",
        "Cap",
        "ObservedAttention",
    ),
    *(f"{name}(KeyDiff)" for name in ("ChunkKV", "DMS", "KeyRerotation", "Chunk")),
    *(f"{name}(KeyDiff)" for name in ("CriticalKV", "CriticalAdaKV", "Block", "Merging")),
)
_HALF = "paged_attention, decode, half of 32768 tokens"
_COMPRESSION = {
    "presses": Table(
        "Press",
        ("Ours", "The host's part", "Its kernels alone", "PyTorch", "Scratch, MB"),
        [*map(_press, _PRESSES)],
    ),
    "presses in a model": Table(
        "The 8B model, in milliseconds",
        ("With", "Without"),
        [
            _with_and_without(
                "SnapKV, in a prefill of 32,768 tokens", "a prefill under a press", "SnapKV", "none"
            ),
            _with_and_without(
                "KVzip's scores, in that and its passes", "a prefill and KVzip", "KVzip", "unscored"
            ),
            _with_and_without(
                "Heads of 0.2 to 1.8 times 4,096 tokens, in a decode step of 32 requests",
                "a decode step after a press",
                "ragged",
                "even",
            ),
        ],
    ),
    "after a press": by_batch(
        "`paged_attention` afterwards",
        ("Even heads", f"{_HALF}, even"),
        ("After AdaKV", f"{_HALF}, AdaKV"),
        ("Uncompressed", "", "uncompressed"),
        batches=BATCHES[:3],
    ),
}


def _norm(label: str, case: str, series: str = GRAPH) -> Row:
    sizes = (1, 1), (1, 32), (1, 256), (32, 32), (32, 256)
    return Row(label, [Cell(case.format(scale), series, batch) for scale, batch in sizes])


def _experts(label: str, op: str, series: str = GRAPH) -> Row:
    return Row(label, [Cell(f"{op}, B tokens", series, batch) for batch in (*BATCHES, 4096)])


_ROUTING_OPS = "moe_topk_select", "noaux_tc", "tritonmoe_preprocess", "moe_expert_reduce"
_GEMM_ROWS = 1, 3, 8, 17, 32, 50, 128, 200, 700, 4096
_COLUMNS = "bfloat16 [K, N]"
_FORMATS = "int4", "int4 in groups", "int8", "fp8", "fp8 in blocks", "bfloat16 [N, K]", _COLUMNS
_GEMM_RIVALS = {
    **dict.fromkeys(("int4", "int4 in groups", "int8"), ("Humming", "Machete")),
    "fp8": ("CUTLASS",),
    "fp8 in blocks": ("DeepGEMM",),
    "bfloat16 [N, K]": ("cuBLAS",),
}


def _beside_rivals() -> Iterator[Line]:
    for label, rivals in _GEMM_RIVALS.items():
        yield label, f"beside rivals, 8B layer, {label}"
        yield from ((name, "", name) for name in rivals)


def _layer(model: str, *formats: str, names_model: bool = False) -> list[Line]:
    """cuBLAS has the last format."""
    ours = [
        (f"{model}, {label}" if names_model else label, f"four_gemms, {model} layer, {label}")
        for label in formats
    ]
    return [*ours, ("cuBLAS", "", "cuBLAS")]


def _quantized_experts(model: str) -> list[Line]:
    return [
        (f"{model}, int4", f"fused_moe_layer, {model}, int4"),
        ("Limit", "", LIMIT),
        ("by FastDeploy's three ops", f"three_moe_ops, {model}, int4"),
        (f"{model}, int8", f"fused_moe_layer, {model}, int8"),
        (f"{model}, fp8 in blocks", f"fused_moe_layer, {model}, fp8 in blocks"),
        ("Limit", "", LIMIT),
    ]


def _quantization(op: str) -> Row:
    cells = [Cell(f"{op}, B rows of 7168", GRAPH, batch) for batch in (1, 32, 256)]
    return Row(f"`{op}`", cells + [Cell(f"{op}, 8192 rows of 7168", one, 1) for one in (GRAPH, "copy")])


_RMS, _PER_HEAD = "rms_norm, {} x B rows of 7168, residual", "rms_norm_per_head, {} x B rows of 32 heads"
_ROW_OPS = (
    *("per_token_quant", "per_token_quant_padding", "masked_per_token_quant", "rms_norm_quant"),
    *("group_swiglu_with_masked", "fused_mask_swiglu_fp8_quant"),
    *(f"{kind}_scaled_fp8_quant" for kind in ("static", "dynamic", "dynamic_per_token")),
    *("fused_rotary_position_encoding", "gelu_tanh"),
)
_MODEL = {
    "norms": Table(
        "Rows",
        (1, 32, 256, "1,024", "8,192"),
        [
            _norm("`rms_norm` with a residual, rows of 7,168", _RMS),
            _norm("Copy", _RMS, "copy"),
            _norm("`rms_norm_per_head`, 32 heads of 128", _PER_HEAD),
            _norm("Copy", _PER_HEAD, "copy"),
        ],
    ),
    "embeddings": by_batch(
        "Rows",
        ("`embedding_lookup`, rows of 7,168", "embedding_lookup, rows of 7168"),
        ("Copy", "", "copy"),
        batches=(1, 32, 256),
        first="",
    ),
    "experts": Table(
        "Tokens",
        (*BATCHES, "4,096"),
        [
            _experts("`fused_moe_layer`", "fused_moe_layer"),
            _experts("an eager burst", "fused_moe_layer", EAGER),
            _experts("Our three ops under FastDeploy's names", "three_moe_ops"),
            _experts("PyTorch's grouped products, compiled", "fused_moe_layer", "PyTorch"),
            _experts("Limit", "fused_moe_layer", LIMIT),
        ],
    ),
    "routing": by_batch(
        "Tokens, among 256 experts",
        *((f"`{op}`", f"{op}, 256 experts") for op in _ROUTING_OPS),
        ("`moe_topk_select`, 6 of 64 experts", "moe_topk_select, 6 of 64 experts"),
        batches=(*BATCHES, 4096),
        first="",
    ),
    "gemm": by_batch("Rows", *_layer("8B", *_FORMATS), batches=_GEMM_ROWS, first=""),
    "gemm of small layers": by_batch(
        "Rows",
        *_layer("ERNIE-4.5-21B", "int4", "int8", _COLUMNS, names_model=True),
        *_layer("Qwen3-0.6B", "int4", "int8", _COLUMNS, names_model=True),
        batches=_GEMM_ROWS,
        first="",
    ),
    "gemm beside rivals": by_batch(
        "Rows",
        *_beside_rivals(),
        batches=(1, 8, 32, 128, 4096),
        first="",
    ),
    "quantized experts": by_batch(
        "Tokens",
        *_quantized_experts("Qwen3-30B-A3B"),
        *_quantized_experts("ERNIE-4.5-21B-A3B"),
        batches=(*BATCHES, 4096),
        first="",
    ),
    "quantization": Table(
        "Rows of 7,168", (1, 32, 256, "8,192", "Its copy"), [*map(_quantization, _ROW_OPS)]
    ),
}


def _growth(label: str, name: str) -> Row:
    factors = ((kind, size) for kind in ("time", "memory") for size in ("batch", "vocab", "context"))
    return Row(label, [Cell(f"growth, {name}", f"{kind} factor", size) for kind, size in factors])


def _decode_step(model: str) -> list[Line]:
    return [(model, f"LLM.step, {model}", EAGER), ("The host's part", "", "host"), ("Limit", "", LIMIT)]


def _beside_pytorch(model: str) -> list[Line]:
    return [(f"PyTorch, {model}", f"LLM.step, {model}", "PyTorch"), ("Ours", "", EAGER)]


_FIRST_TOKEN_MODELS = "1B", "8B", "8B-fp8", "8B-wint4"


def _first_token(label: str, series: str) -> Row:
    return Row(label, [Cell(f"first token, {model}", series, 1, 1000) for model in _FIRST_TOKEN_MODELS])


def _rates(size: str) -> Row:
    sources = ((side, part) for part in ("prefill", "decode") for side in ("ours", "Transformers"))
    return Row(size, [Cell(f"tokens a second, {size}", *source) for source in sources])


def _quantized_rates(name: str) -> Row:
    sources = ((size, part) for size in ("1 x 32", "8 x 32") for part in ("prefill", "decode"))
    return Row(
        name, [Cell(f"tokens a second, {size}", f"ours, 360M, {name}", part) for size, part in sources]
    )


_WHOLE = {
    "growth": Table(
        "Factor on the time, then on the memory",
        ("Batch", "Vocabulary", "Context") * 2,
        [
            _growth("`sample_tokens` with penalties", "sample_tokens"),
            _growth(f"`{_REJECTION}`", "rejection_sampler"),
            _growth("`top_p_candidates`", "candidates"),
            _growth("`speculate_pre_process`", "packing"),
            _growth("Decode attention", "decode"),
            _growth("SnapKV", "snapkv"),
        ],
    ),
    "engine": by_batch(
        "A decode step",
        *_decode_step("1B"),
        *_decode_step("8B"),
        *_decode_step("8B-fp8"),
        *_decode_step("8B-wint4"),
        *_decode_step("30B-A3B-wint4"),
        batches=BATCHES[:4],
    ),
    "engine beside pytorch": by_batch(
        "A decode step", *_beside_pytorch("1B"), *_beside_pytorch("8B"), batches=BATCHES[:4]
    ),
    "traffic": Table(
        "Mixed traffic",
        ("Output tokens a second",),
        [
            Row("8B", [Cell("mixed traffic, 8B", "ours, plain cache", 1)]),
            Row("8B-fp8", [Cell("mixed traffic, 8B-fp8", "ours, plain cache", 1)]),
            Row("with the 4-bit cache", [Cell("mixed traffic, 8B-fp8", "ours, 4-bit cache", 1)]),
        ],
    ),
    "traffic of vllm": Table(
        "The same traffic",
        ("Output tokens a second",),
        [Row("vLLM, 8B-fp8 with its fp8 cache", [Cell("mixed traffic, 8B-fp8", "vLLM, fp8 cache", 1)])],
    ),
    "drafts": Table(
        "A step of the 8B model, B = 1",
        ("With the 1B", "With an MTP layer"),
        [
            Row(label, [Cell(f"drafts, 8B with {draft}", series, 1) for draft in ("1B", "mtp")])
            for label, series in {
                "Without guesses": "ours, no guesses",
                "With 3 guesses": "ours, 3 guesses",
                "The limit of the draft's three passes": "the draft's limit",
            }.items()
        ],
    ),
    "adapted drafts": Table(
        "With the 1B, in percent",
        ("Acceptance, B = 1", "Speed, of that without a draft", "Acceptance, B = 8", "Speed"),
        [
            Row(
                f"A draft that is {kind}",
                [
                    Cell("drafts, 8B with 1B", f"ours, {figure}, {kind}", batch, 0.01)
                    for batch in (1, 8)
                    for figure in ("acceptance", "speed-up")
                ],
            )
            for kind in ("often right", "never right")
        ],
    ),
    "first token": Table(
        "Milliseconds from the call to the first token",
        _FIRST_TOKEN_MODELS,
        [
            _first_token("4,096 new tokens, in one step", "ours, a new prompt"),
            _first_token("Their 16-bit cuBLAS products alone", "its cuBLAS products"),
            _first_token("16 new tokens, after 4,096 from the prefix cache", "ours, after a prefix hit"),
        ],
    ),
    "engine settings": by_batch(
        "A decode step of the 1B model",
        ("Greedy", "LLM.step with settings, 1B", "ours, plain"),
        ("With 3 guesses, searched for but never found", "", "ours, guesses never found"),
        ("With a mask that never changes", "", "ours, a constant mask"),
        ("With a new mask at each step", "", "ours, a new mask each step"),
        ("Sampled from the whole vocabulary", "", "ours, sampled"),
        (
            "Sampled, with 3 guesses that are seldom found and never right",
            "",
            "ours, sampled, guesses seldom found",
        ),
        batches=[32],
    ),
    "long prompt": Table(
        "Milliseconds to the first token of 20,000",
        ("1B",),
        [
            Row(label, [Cell("first token of 20000, 1B", f"ours, {series}", 1, 1000)])
            for label, series in (
                ("The plain cache", "plain"),
                ("The 4-bit cache", "4-bit"),
                ("`KeyDiffPress(0.5)`", "KeyDiff"),
                ("`BlockPress(KeyDiffPress(0.5))`", "Block(KeyDiff)"),
            )
        ],
    ),
    "cpu ops": by_batch(
        "",
        ("`sample_tokens`, top-k 50, top-p 0.9", _seeded(_COMMON), EAGER),
        ("Paddle's softmax, sort and multinomial", "", "Paddle softmax, sort, multinomial"),
        ("`top_p_candidates`, K = 5", "top_p_candidates, K = 5, peaked float32", EAGER),
        ("`paddle.topk`", "", "paddle.topk"),
        ("`speculate_get_logits`", "speculate_get_logits, V = 151936", EAGER),
        ("`speculate_get_target_logits`", "speculate_get_target_logits, V = 151936", EAGER),
        ("`memcpy`, one thread", "", "copy"),
        (
            "`ngram_match`, 8,192 tokens without a match",
            "ngram_match, 8192 tokens of history, no match",
            EAGER,
        ),
        ("A plain scan for each n-gram size, one thread", "", "plain scan"),
        ("`ngram_match`, one token repeated", "ngram_match, 8192 tokens of history, repetitive", EAGER),
        ("The plain scan", "", "plain scan"),
        ("`PagedCache.step`, 32 layers of 8 heads", "paged_cache_step, 32 layers", EAGER),
        batches=(1, 32, 128),
        on_cpu=True,
    ),
    "cpu gemm": by_batch(
        "Rows",
        *(
            line
            for label in ("int4", "int4 in groups", "int8", "fp8", "bfloat16 [N, K]", "bfloat16 [K, N]")
            for line in ((label, f"four_gemms, 8B layer, {label}", EAGER), ("Limit", "", LIMIT))
        ),
        batches=(1, 3, 8, 17, 32),
        first="",
        on_cpu=True,
    ),
    "cpu engine": Table(
        "Tokens a second, for prompts x tokens",
        ("Prefill", "Transformers", "Decode", "Transformers"),
        [*map(_rates, ("1 x 32", "1 x 1000", "8 x 128"))],
        on_cpu=True,
    ),
    "cpu quantized": Table(
        "Tokens a second",
        ("Prefill, 1 x 32", "Decode", "Prefill, 8 x 32", "Decode"),
        [*map(_quantized_rates, ("16 bits", "wint8", "fp8", "wint4"))],
        on_cpu=True,
    ),
}

_BESIDE = "beside FastDeploy"


def _beside(label: str, case: str) -> list[Line]:
    return [(label, f"{_BESIDE}, {case}"), ("FastDeploy", "", "FastDeploy")]


# Each recording's label, and the kinds of step.
STEP_MODELS = {
    "ERNIE-4.5-21B-A3B-wint4": "ERNIE-4.5-21B-A3B, `wint4`",
    "Qwen3-30B-A3B-wint4": "Qwen3-30B-A3B, `wint4`",
    "8B-wint8": "Llama 3.1 8B's shape, `wint8`",
    "Qwen3-0.6B-bf16": "Qwen3-0.6B, bfloat16",
}
STEP_KINDS = {"1": "B = 1", "32": "32", "128": "128", "prefill": "A prefill of 4,096"}


def step_cells(model: str, side: str) -> list[Cell]:
    return [Cell(f"a whole step, {model}", side, kind) for kind in STEP_KINDS]


_FASTDEPLOY = {
    "whole steps": Table(
        "A whole step",
        list(STEP_KINDS.values()),
        [
            Row(name, step_cells(model, side))
            for model, label in STEP_MODELS.items()
            for name, side in ((label, "ours"), ("FastDeploy", "FastDeploy"))
        ],
    ),
    "host time": Table(
        "A layer's host time, B = 1",
        ("Our calls", "FastDeploy's", "Our Python", "FastDeploy's"),
        [
            Row(
                label,
                [
                    Cell(f"a layer's host time, {model}", side, part)
                    for part in ("calls", "Python")
                    for side in ("ours", "FastDeploy")
                ],
            )
            for model, label in STEP_MODELS.items()
        ],
    ),
    "fastdeploy": by_batch(
        "",
        *_beside("A step's ops outside the layers", "the ops outside the layers"),
        *_beside("`append_attention`, decode at 1,024 tokens", "decode, 1024 tokens"),
        ("FastDeploy's optional `decode_unified_attention`", "", "FastDeploy, unified"),
        *_beside("`append_attention`, decode at 4,096 tokens", "decode, 4096 tokens"),
        *_beside("The same with an int8 cache", "decode, 4096 tokens, int8"),
        *_beside("`append_attention`, a prefill of 4,096 tokens", "prefill, 4096 tokens"),
        *_beside(f"`{_PENALTIES}`", "penalties"),
        *(
            line
            for op in (_REJECTION, "top_k_renorm_probs", "top_p_candidates")
            for line in _beside(f"`{op}`", op)
        ),
        batches=(1, 32, 128),
    ),
    "standalone": Table(
        "Generated tokens a second, for prompts x tokens",
        ("FastDeploy, standalone", "Our engine"),
        [
            Row(
                size,
                [
                    Cell("generated tokens a second", side, size)
                    for side in ("FastDeploy, standalone", "our engine")
                ],
            )
            for size in ("1 x 32", "8 x 32", "32 x 32", "1 x 1000")
        ],
        on_cpu=True,
    ),
}

_LATENT, _ENCODER = "multi_head_latent_attention", "ragged_attention, 4096 patches"
_FEW, _ONE = "16 tokens a request", "1 tokens a request"
_SMALL_OPS = {
    "prefill_mla_write_cache": _FEW,
    "decode_mla_write_cache": _ONE,
    "get_position_ids_and_slot_mapping": "decode",
    "merge_prefill_decode_output": "16 heads",
    "gqa_rope_write_cache": _FEW,
    "decoder_write_cache_with_rope": "decode",
    "decode_unified_attention": "4096 tokens",
    "config_for_attention": "decode",
    "fused_neox_rope_embedding": _FEW,
    "text_image_index_out": _FEW,
    "text_image_gather_scatter": _FEW,
    "update_attn_mask_offsets": _FEW,
    "grouped_topk": "256 experts",
}
_BACKENDS = {
    "latent": by_batch(
        "MLA's decoding, 4,096 tokens",
        *(
            line
            for heads in (16, 128)
            for line in (
                (f"{heads} heads", f"{_LATENT}, {heads} heads, 4096 tokens"),
                ("FlashMLA", "", "FlashMLA"),
                ("FlashAttention 3", "", "FlashAttention 3"),
                (f"{heads} heads, uneven lengths", f"{_LATENT}, {heads} heads, 4096 tokens, ragged"),
            )
        ),
        ("Limit: one read", f"{_LATENT}, 16 heads, 4096 tokens", LIMIT),
        batches=(1, 8, 32, 128),
    ),
    "encoders": by_batch(
        "`ragged_attention`, 16 heads, 4,096 tokens",
        ("PaddleOCR-VL's heads of 72", f"{_ENCODER}, heads of 72"),
        ("cuDNN", "", "cuDNN"),
        ("ERNIE-VL's heads of 80", f"{_ENCODER}, heads of 80"),
        ("cuDNN", "", "cuDNN"),
        ("MLA's causal prefill", "ragged_attention, MLA's prefill, 4096 tokens"),
        batches=(1, 8),
    ),
    "backend ops": Table(
        "B = 32",
        ["Ours", "Limit"],
        [
            Row(f"`{op}`", [Cell(f"{op}, {variant}", series, 32) for series in (GRAPH, LIMIT)])
            for op, variant in _SMALL_OPS.items()
        ],
    ),
}

TABLES = _SAMPLING | _STEP | _ATTENTION | _BACKENDS | _COMPRESSION | _MODEL | _WHOLE | _FASTDEPLOY


class Headline(NamedTuple):
    """A bar of the README's plot. Both cells are of equal work."""

    label: str
    ours: Cell
    rival_name: str
    rival: Cell


def _headline(
    label: str, case: str, batch: int, name: str, rival: str | tuple[str, ...], ours: str = GRAPH
) -> Headline:
    return Headline(label, Cell(case, ours, batch), name, Cell(case, rival, batch))


HEADLINES = (
    _headline(
        "A step's ops outside the layers, B = 32",
        f"{_BESIDE}, the ops outside the layers",
        32,
        "FastDeploy",
        "FastDeploy",
    ),
    _headline("Decode attention, B = 1", f"{_BESIDE}, decode, 4096 tokens", 1, "FastDeploy", "FastDeploy"),
    _headline("Decode attention, B = 32", f"{_BESIDE}, decode, 4096 tokens", 32, "FastDeploy", "FastDeploy"),
    _headline("Prefill attention", f"{_BESIDE}, prefill, 4096 tokens", 1, "FastDeploy", "FastDeploy"),
    _headline("Sampling, B = 32", _seeded(_COMMON), 32, "FlashInfer", _FASTEST),
    _headline(
        "Paged decode attention, B = 32",
        "paged_attention, decode, 4096 tokens",
        32,
        "FlashInfer",
        "FlashInfer",
    ),
    _headline("A layer's experts, B = 32", "fused_moe_layer, B tokens", 32, "PyTorch", "PyTorch"),
    Headline(
        "SnapKV on a layer, 32,768 tokens",
        Cell("press.compress, SnapKV", EAGER, 1),
        "PyTorch",
        Cell("compress, SnapKV, 32768 tokens", "PyTorch", 1),
    ),
    _headline("Our engine's 8B step, B = 1", "LLM.step, 8B", 1, "PyTorch", "PyTorch", EAGER),
)
