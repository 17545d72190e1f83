"""This module scores an OpenAI-compatible server, with whatever press that server has."""

import functools
import http.client
import json
import os
import re
import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastdeploy_ops._needle import report
from fastdeploy_ops._needle.prompts import Prompt, PromptSource
from fastdeploy_ops._needle.rows import SERVER, Row, RowFile
from fastdeploy_ops._needle.text import printable
from fastdeploy_ops._text_files import writing

Messages = list[dict[str, str]]
_TIMEOUT_SECONDS = 900
_QUOTED_CHARACTERS = 300
# FastDeploy 2.5 takes a temperature of 0 for 1, and vLLM refuses a top-p of 0.
_GREEDY = {"temperature": 0, "top_p": 1e-6}
_CONTINUING = {"add_generation_prompt": False, "continue_final_message": True}
# vLLM and SGLang read these from the request, and FastDeploy from its template's keywords.
_CONTINUING_FIELDS = _CONTINUING | {"chat_template_kwargs": _CONTINUING}
_ONE_TOKEN = "a"
_UNKNOWN_FIELDS = "cache", "ratio", "cache_bytes_before", "cache_bytes_after", "kl_divergence", "kept"


class _RefusedError(ValueError):
    """The server has answered with an error."""


class Server:
    def __init__(self, url: str, model: str | None) -> None:
        if not re.match(r"https?://[^/]", url, re.IGNORECASE):
            raise ValueError(f"--server: expected a URL such as http://localhost:8000, got {url!r}")
        base = url.rstrip("/").removesuffix("/chat/completions")
        self._base = base if re.search(r"[^/]/v\d", base) else f"{base}/v1"
        self.model = model or str(self._field(self._fetch("models"), "data", 0, "id"))
        self._size_of = functools.cache(lambda text: self._prompt_tokens([_user(text)]))

    def count_tokens(self, text: str) -> int:
        """The server counts each sentence once, since a whole text would cost it a long prefill each time."""
        first, *others = re.split(r"(?<=\.)(?= )", text)
        least = self._size_of(_ONE_TOKEN)
        return (
            self._size_of(first) - least + 1 + sum(self._size_of(_ONE_TOKEN + one) - least for one in others)
        )

    @functools.cached_property
    def continues_replies(self) -> bool:
        """This holds if a reply's given start adds only its own tokens to the prompt."""
        messages = [_user(_ONE_TOKEN), _assistant(_ONE_TOKEN)]
        try:
            return self._prompt_tokens(messages, **_CONTINUING_FIELDS) == self._size_of(_ONE_TOKEN) + 1
        except _RefusedError:
            return False

    def answer(self, prompt: Prompt, limit: int) -> str:
        text, fields = prompt.context + prompt.question, {}
        if prompt.answer_prefix and self.continues_replies:
            messages, fields = [_user(text), _assistant(prompt.answer_prefix)], _CONTINUING_FIELDS
        else:
            messages = [_user(f"{text}\n{prompt.answer_prefix}" if prompt.answer_prefix else text)]
        try:
            message = self._field(self._chat(messages, limit, **fields), "choices", 0, "message")
        except ValueError as error:
            raise ValueError(f"{prompt.source}: {error}") from None
        return str(message.get("content") or "")

    def _prompt_tokens(self, messages: Messages, **fields: Any) -> int:
        return int(self._field(self._chat(messages, 1, **fields), "usage", "prompt_tokens"))

    def _chat(self, messages: Messages, limit: int, **fields: Any) -> Any:
        body = {"model": self.model, "messages": messages, "max_tokens": limit} | _GREEDY | fields
        return self._fetch("chat/completions", json.dumps(body).encode())

    def _fetch(self, path: str, body: bytes | None = None) -> Any:
        url = f"{self._base}/{path}"
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        if key := os.environ.get("OPENAI_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                content = response.read()
        except urllib.error.HTTPError as error:
            with error:
                raise _RefusedError(
                    f"--server: {url} answered {error.code}: {_quoted(error.read())}"
                ) from None
        except (OSError, http.client.HTTPException) as error:
            raise ValueError(f"--server: {url} gave no answer: {getattr(error, 'reason', error)}") from None
        try:
            return json.loads(content)
        except ValueError:
            raise ValueError(f"--server: expected JSON from {url}, got {_quoted(content)}") from None

    @staticmethod
    def _field(reply: Any, *path: str | int) -> Any:
        try:
            found = functools.reduce(lambda value, key: value[key], path, reply)
        except (LookupError, TypeError):
            found = None
        if found is None:
            name = ".".join(map(str, path))
            raise _RefusedError(
                f"--server: expected a reply with {name}, got {_quoted(json.dumps(reply).encode())}"
            )
        return found


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _assistant(text: str) -> dict[str, str]:
    return {"role": "assistant", "content": text}


def _quoted(content: bytes) -> str:
    return printable(content.decode(errors="replace")[:_QUOTED_CHARACTERS])


def score_server(server: Server, source: PromptSource, batch: int, output: Path) -> str:
    """Return the table. No row is ever reused, since a server's settings can change unseen."""
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
    file, setup = RowFile(output / "rows.jsonl"), uuid.uuid4().hex[:24]
    asked = source.prompts(server.count_tokens)
    rows: list[Row] = []
    threads = ThreadPoolExecutor(batch)
    try:
        answers = threads.map(lambda prompt: server.answer(prompt, source.answer_limit(prompt)), asked)
        for prompt, answer in zip(tqdm(asked, desc="Answers", unit="answer"), answers, strict=True):
            heading = {
                "key": f"{setup}-{len(rows)}",
                "setup": setup,
                "model": server.model,
                "seed": source.seed,
            }
            rows.append(heading | _row(prompt, answer))
            file.add(rows[-1:])
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    table = report.score_table(rows)
    with writing(path := output / "table.md"):
        path.write_text(table, "utf-8")
    return table


def _row(prompt: Prompt, answer: str) -> Row:
    row: Row = {"task": prompt.task, "length": prompt.length, "sample": prompt.sample, "press": SERVER}
    row |= {"expected": list(prompt.expected), "answer": answer, "score": prompt.score(answer)}
    return row | {"correct": row["score"] == 1} | dict.fromkeys(_UNKNOWN_FIELDS)
