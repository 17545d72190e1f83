"""The tests start these servers. A start is slow, so each runs once, with all of its scenarios."""

import functools
import json
from dataclasses import dataclass, field

from unittests.real_fastdeploy import family_models, models, scenarios
from unittests.real_fastdeploy.family_judges import JUDGES
from unittests.real_fastdeploy.judge import NumpyModel, faults
from unittests.real_fastdeploy.pressed_judge import Press, PressedModel
from unittests.real_fastdeploy.sandbox import last_words, new_folder, run_in_sandbox

_LIMITS = {
    "max_model_len": scenarios.MAX_LENGTH,
    "max_num_seqs": scenarios.SLOTS,
    "max_num_batched_tokens": scenarios.CHUNK,
    "num_gpu_blocks_override": scenarios.BLOCKS,
}


class Run:
    """A run is what one start of FastDeploy left in its folder."""

    def __init__(self, checkout, folder, plan, variables):
        self.folder, self.plan = folder, plan
        (folder / "plan.json").write_text(json.dumps(plan))
        # The OpenAI server's client starts that through `run` itself.
        through_run = () if plan["over_http"] else ("-m", "fastdeploy_ops", "run")
        words = *through_run, "-m", "unittests.real_fastdeploy.client"
        ours = {"DTYPE": "float32", "REPORT_FILE": str(folder / "report.json"), "TEST_FOLDER": str(folder)}
        variables = {f"FASTDEPLOY_OPS_{name}": value for name, value in ours.items()} | variables
        self.status = run_in_sandbox(checkout, folder, words, variables)

    def result(self, scenario):
        path = self.folder / "results.json"
        results = json.loads(path.read_text()) if path.exists() else {}
        assert scenario in results, f"FastDeploy did not finish {scenario}.\n{last_words(self.folder)}"
        return results[scenario]

    def exchanges(self, scenario):
        requests = [request for batch in self.plan["scenarios"][scenario] for request in batch]
        return list(zip(requests, self.result(scenario)["replies"], strict=True))

    def traced(self, scenario, op):
        """Return the observed arguments of each call of the op."""
        lines = (line for path in self.folder.glob("trace-*") for line in path.read_text().split("\n")[:-1])
        return [call for call in map(json.loads, lines) if (call["scenario"], call["op"]) == (scenario, op)]

    def blocks(self, scenario):
        """Return the scheduler's states, as `observer` describes them."""
        return self.traced(scenario, "scheduler")

    def processes(self):
        """Return each process's entry in the report."""
        assert self.status == 0, f"FastDeploy ended with {self.status}.\n{last_words(self.folder)}"
        return list(json.loads((self.folder / "report.json").read_text())["processes"].values())

    def total(self, op, count="served"):
        return sum(process["ops"].get(op, {}).get(count, 0) for process in self.processes())


@dataclass(frozen=True, eq=False)
class Server:
    name: str
    model: models.Model
    scenarios: str
    options: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)
    over_http: bool = False
    press: Press | None = None

    @functools.cached_property
    def judge(self):
        if self.press:
            return PressedModel(self.model, self.press)
        return JUDGES.get(self.model.config["model_type"], NumpyModel)(self.model)

    @property
    def speculates(self):
        return "speculative_config" in self.options

    def why_not(self, scenario, release):
        """Return the fault of FastDeploy's own Python for which a release is not asked a scenario."""
        if scenario == "stop_tokens" and release in ("2.3", "2.4"):
            return "it does not pass a request's stop tokens on to its worker"
        if release != "2.3":
            return ""
        if scenario == "repetition_penalty":
            return "its worker never stores the prompt for the penalty"
        if scenario == "stop_strings" and self.speculates:
            return "it looks for no stop sequence under speculation"
        if scenario == "chunk_logprobs" and self.speculates:
            return "with logprobs under speculation, it replies with a token for each chunk of a prompt"
        return ""

    def start(self, checkout, **variables):
        folder = new_folder(f"{checkout.release}-{self.name}")
        options = _LIMITS | self.options | {"model": str(self.model.write(folder / "model"))}
        if options.get("speculative_config", {}).get("method") == "mtp":
            draft_model = self.model.write_draft_model(folder / "draft", checkout.release)
            options["speculative_config"] = options["speculative_config"] | {"model": str(draft_model)}
        asked = scenarios.Scenarios(self.judge)
        names = [name for name in self.scenarios.split() if not self.why_not(name, checkout.release)]
        batches = {name: asked.batches(name) for name in names}
        if "images" in names:
            # PaddleOCR-VL takes no prompt of ids.
            for request in (request for asked in batches.values() for batch in asked for request in batch):
                request.setdefault("texts", [models.text_of(request["prompt"])])
        plan = {"over_http": self.over_http, "options": options, "scenarios": batches}
        # Up to 2.4 a preempted request waits for the next step, and none follows if the others have ended.
        plan["needs_waking"] = ["preemption"] if checkout.release in ("2.3", "2.4") else []
        pressing = self.press.variables if self.press else {}
        return Run(checkout, folder, plan, pressing | self.variables | variables)

    def faults(self, run, scenario):
        """Return what the NumPy model finds wrong in the scenario's replies."""
        return [
            f"request {number}: {fault}"
            for number, (request, reply) in enumerate(run.exchanges(scenario))
            for fault in faults(self.judge, request, reply, self.speculates)
        ]


@functools.cache
def started(server, checkout):
    return server.start(checkout)


_ALWAYS = "short greedy stop_strings stop_tokens chunks sampled"
_MTP = {"method": "mtp", "num_speculative_tokens": 2, "num_model_steps": 2}

DENSE = Server(
    "dense",
    models.DENSE,
    f"{_ALWAYS} penalties repetition_penalty prefix_hit host_cache preemption",
    {"swap_space": 0.003},
    over_http=True,
)
TWO_RANKS = Server(
    "two_ranks",
    models.MOE,
    f"{_ALWAYS} logprobs chunk_logprobs prefix_hit preemption",
    {"tensor_parallel_size": 2, "enable_logprob": True},
)
NGRAM = Server(
    "ngram",
    models.PREDICTABLE_DENSE,
    f"{_ALWAYS} drafts preemption",
    {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
)
MTP = Server("mtp", models.PREDICTABLE_ERNIE, f"{_ALWAYS} drafts preemption", {"speculative_config": _MTP})
MTP_LOGPROBS = Server(
    "mtp_logprobs",
    models.PREDICTABLE_ERNIE,
    "short stop_strings logprobs chunk_logprobs drafts_with_logprobs",
    {
        "speculative_config": _MTP | {"num_speculative_tokens": 1, "num_model_steps": 1},
        "enable_logprob": True,
    },
)
SERVERS = DENSE, TWO_RANKS, NGRAM, MTP, MTP_LOGPROBS
GUIDED = Server(
    "guided",
    models.DENSE,
    "short stop_strings guided",
    {"guided_decoding_backend": "xgrammar", "enable_logprob": True},
)


def _of_family(name, model, more="", **variables):
    asked = f"short stop_strings greedy logprobs chunks {more}"
    limits = {"limit_mm_per_prompt": {"image": 2}} if "images" in more else {}
    return Server(name, model, asked, {"enable_logprob": True} | limits, variables)


DEEPSEEK = _of_family("deepseek", family_models.DEEPSEEK, "prefix_hit", FD_ATTENTION_BACKEND="MLA_ATTN")
GLM = _of_family("glm", family_models.GLM)
FLASH = _of_family("flash", family_models.GLM, "prefix_hit", FD_ATTENTION_BACKEND="FLASH_ATTN")
UNIFIED = _of_family(
    "unified", models.DENSE, FD_ATTENTION_BACKEND="FLASH_ATTN", USE_DECODE_UNIFIED_ATTENTION="1"
)
FLASH_MASK = _of_family("flash_mask", models.DENSE, FD_ATTENTION_BACKEND="FLASH_MASK_ATTN")
PADDLE_OCR = _of_family("paddle_ocr", family_models.PADDLE_OCR, "images")
ERNIE_VL = _of_family("ernie_vl", family_models.ERNIE_VL, "images")
