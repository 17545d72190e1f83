"""This program runs in the sandbox. It starts FastDeploy, sends plan.json's requests and saves the replies.

It imports nothing of the tests', so that it needs only what FastDeploy does.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

ADDRESS, PORT = "127.0.0.1", 8180
START_SECONDS, BATCH_SECONDS, WAKE_SECONDS = 180, 90, 5
# Each process writes its report once a second.
REPORT_SECONDS = 1.5
PROMPT_PARTS = {"prompt", "texts", "images", "regex", "token_sets", "messages", "opening"}


class Offline:
    """This client runs FastDeploy's `LLM`, in this process."""

    def __init__(self, options):
        from fastdeploy import LLM

        self.llm = LLM(**options)
        # FastDeploy's `LLM` looks for it one level too high.
        engine = self.llm.llm_engine
        engine.guided_decoding_checker = engine.engine.guided_decoding_checker
        threading.Thread(target=self._end_with_worker, daemon=True).start()

    def _end_with_worker(self):
        print(f"\nThe worker ended with {self.llm.llm_engine.worker_proc.wait()}.", flush=True)
        os._exit(1)

    def answer(self, requests):
        from fastdeploy.engine.sampling_params import GuidedDecodingParams, SamplingParams

        prompts = [
            self._with_images(request) if "texts" in request else request["prompt"] for request in requests
        ]
        settings = [{name: request[name] for name in request.keys() - PROMPT_PARTS} for request in requests]
        for request, chosen in zip(requests, settings, strict=True):
            if "regex" in request:
                chosen["guided_decoding"] = GuidedDecodingParams(regex=request["regex"])
        params = [SamplingParams(**chosen) for chosen in settings]
        ask = self.llm.generate
        if "messages" in requests[0]:
            ask, prompts = self.llm.chat, [request["messages"] for request in requests]
        results = ask(prompts, params if len(params) > 1 else params[0])
        return [self._reply(result.outputs) for result in results]

    def _with_images(self, request):
        import numpy as np
        from PIL import Image

        is_ernie = "ernie" in self.llm.llm_engine.cfg.model_config.model_type
        placeholder = "<|image@placeholder|>" if is_ernie else "<|IMAGE_PLACEHOLDER|>"
        images = [Image.fromarray(np.uint8(pixels)) for pixels in request.get("images", ())]
        return {"prompt": placeholder.join(request["texts"]), "multimodal_data": {"image": images}}

    @staticmethod
    def _reply(output):
        reply = {"tokens": [int(token) for token in output.token_ids]}
        if listed := output.top_logprobs:
            entries = zip(*(listed.values() if isinstance(listed, dict) else listed), strict=True)
            reply["logprobs"] = [
                {"ids": ids, "values": values, "rank": rank} for ids, values, rank in entries
            ]
        return reply


class OpenAi:
    """This client starts FastDeploy's OpenAI server, and streams each reply from it."""

    def __init__(self, options):
        words = ["--host", ADDRESS, "--port", str(PORT), "--metrics-port", str(PORT + 1), "--workers", "1"]
        for name, value in options.items():
            words += [f"--{name.replace('_', '-')}", value if isinstance(value, str) else json.dumps(value)]
        module = "fastdeploy.entrypoints.openai.api_server"
        server = subprocess.Popen([sys.executable, "-m", "fastdeploy_ops", "run", "-m", module, *words])
        while server.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{ADDRESS}:{PORT}/health"):
                return
            time.sleep(0.5)
        sys.exit("The server ended before it was ready.")

    def answer(self, requests):
        with ThreadPoolExecutor(len(requests)) as threads:
            return list(threads.map(self._streamed, requests))

    @staticmethod
    def _streamed(request):
        path = "chat/completions" if "messages" in request else "completions"
        if "messages" in request:
            request = {name: value for name, value in request.items() if name not in ("prompt", "opening")}
        body = json.dumps(request | {"stream": True, "return_token_ids": True}).encode()
        asked = urllib.request.Request(
            f"http://{ADDRESS}:{PORT}/v1/{path}", body, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(asked) as response:
            events = [line.decode().removeprefix("data: ").strip() for line in response if line.strip()]
        if events[-1] != "[DONE]" or any("choices" not in json.loads(event) for event in events[:-1]):
            raise RuntimeError(f"The stream is {events}")
        choices = [choice for event in events[:-1] for choice in json.loads(event)["choices"]]
        parts = [choice.get("delta", choice) for choice in choices]
        return {
            "tokens": [token for part in parts for token in part.get("completion_token_ids") or ()],
            "text": "".join(part.get("text") or part.get("content") or "" for part in parts),
            "events": len(choices),
            "finish_reason": choices[-1]["finish_reason"],
        }


def _count_preemptions():
    logs = (path.read_text(errors="replace") for path in Path("log").glob("fastdeploy*") if path.is_file())
    return sum(log.count("Preempted request id") for log in logs)


@contextlib.contextmanager
def _deadline(seconds, work):
    """FastDeploy waits for ever for a child process that has died."""

    def give_up():
        print(f"\n{work} took more than {seconds} s.", flush=True)
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.start()
    yield
    timer.cancel()


def _answer_and_wake(server, batch):
    """A request for one token makes an idle worker take a step."""
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(server.answer, batch)
        while wait([answer], WAKE_SECONDS).not_done:
            server.answer([{"prompt": [0, 0], "max_tokens": 1}])
        return answer.result()


def main():
    plan, results = json.loads(Path("plan.json").read_text()), {}
    with _deadline(START_SECONDS, "The start"):
        server = (OpenAi if plan["over_http"] else Offline)(plan["options"])
    for scenario, batches in plan["scenarios"].items():
        Path("scenario.new").write_text(scenario)
        Path("scenario.new").replace("scenario")
        replies, preemptions = [], _count_preemptions()
        for batch in batches:
            with _deadline(plan.get("batch_seconds", BATCH_SECONDS), f"A batch of {scenario}"):
                needs_waking = scenario in plan.get("needs_waking", ())
                replies += _answer_and_wake(server, batch) if needs_waking else server.answer(batch)
        results[scenario] = {"replies": replies, "preemptions": _count_preemptions() - preemptions}
        Path("results.json").write_text(json.dumps(results))
    if words := plan.get("needle"):
        command = sys.executable, "-m", "fastdeploy_ops", "needle", "--server", f"http://{ADDRESS}:{PORT}"
        subprocess.run([*command, *words], check=True)
    time.sleep(REPORT_SECONDS)


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)  # The sandbox ends FastDeploy's processes, sooner than its own exit does.
