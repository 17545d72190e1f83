"""`needle --server` asks a stand-in server, whose tokens are words."""

import contextlib
import io
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from fastdeploy_ops.__main__ import main
from fastdeploy_ops._needle import prompts
from fastdeploy_ops._needle.rows import RowFile
from unittests.support.processes import ProcessCase


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(
            *((200, {"data": [{"id": "first"}]}) if self.path == "/v1/models" else (404, "No such page"))
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        self.reply(*self.server.respond(body))

    def reply(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def log_message(self, *arguments):
        pass


def knowing(body):
    """It finds the asked number if that is even. Its template adds three tokens."""
    text = " ".join(message["content"] for message in body["messages"])
    key = re.search(r"give for (\S+)\?", text)
    found = key and re.search(rf"number for {key[1]} is (\d+[02468])\.", text)
    choices = [{"message": {"content": found[1] if found else None}}]
    return 200, {"choices": choices, "usage": {"prompt_tokens": len(text.split()) + 3}}


class TestServer(ProcessCase):
    def setUp(self):
        super().setUp()
        environment = mock.patch.dict(os.environ, no_proxy="*", OPENAI_API_KEY="")
        environment.start()
        self.addCleanup(environment.stop)
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.asked, self.server.respond = [], knowing
        threading.Thread(target=self.server.serve_forever, args=(0.01,)).start()
        self.addCleanup(self.server.server_close)
        self.addCleanup(self.server.shutdown)
        self.url = f"http://127.0.0.1:{self.server.server_port}"

    def needle(self, *arguments, url=None):
        words = "needle", "--server", url or self.url, "--output", self.folder, "--samples", 6, *arguments
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()):
            main([*map(str, words)])
        return printed.getvalue()

    def questions(self):
        return [body for body in self.server.asked if body["max_tokens"] > 1]

    def test_it_asks_the_engines_prompts_and_scores_the_answers(self):
        printed = self.needle("--lengths", 500, "--batch", 1)
        expected = [prompts.generated(0, 500, i, lambda text: len(text.split()) + 32) for i in range(6)]
        self.assertEqual(
            [[message["content"] for message in body["messages"]] for body in self.questions()],
            [[prompt.context + prompt.question, prompt.answer_prefix] for prompt in expected],
        )
        is_even = [int(prompt.expected[0]) % 2 == 0 for prompt in expected]
        self.assertIn(sum(is_even), range(1, 6))
        self.assertRegex(printed, rf"\| 500 +\| {sum(is_even)}/6")
        self.assertIn((self.folder / "table.md").read_text(), printed)
        self.assertEqual(
            [row["correct"] for row in RowFile(self.folder / "rows.jsonl").rows.values()], is_even
        )
        self.assertEqual({(body["model"], body["key"]) for body in self.server.asked}, {("first", None)})

    def test_a_second_run_asks_again_and_keeps_the_first_rows(self):
        self.needle()
        os.environ["OPENAI_API_KEY"] = "secret"
        for ending in ("/", "/v1", "/v1/chat/completions"):
            self.needle("--model", "other", url=self.url + ending)
        self.assertEqual(len(RowFile(self.folder / "rows.jsonl").rows), 24)
        later = {(body["model"], body["key"], body["path"]) for body in self.questions()[6:]}
        self.assertEqual(later, {("other", "Bearer secret", "/v1/chat/completions")})

    def test_a_server_that_continues_no_reply_gets_its_start_in_the_question(self):
        def closing(body):
            status, reply = knowing(body)
            reply["usage"]["prompt_tokens"] += 4 * len(body["messages"])
            return status, reply

        for respond in (
            closing,
            lambda body: (400, "Unknown") if "continue_final_message" in body else knowing(body),
        ):
            self.server.asked, self.server.respond = [], respond
            self.needle()
            self.assertEqual(len(self.questions()), 6)
            for body in self.questions():
                [message] = body["messages"]
                self.assertRegex(message["content"], r"\?\nAccording to the text, .* is$")

    def test_errors_name_their_cause(self):
        def too_long(body):
            return (400, {"error": "too long"}) if body["max_tokens"] > 1 else knowing(body)

        for pattern, respond, arguments, url in (
            ("sample 0 of length 1024: .* answered 400: .*too long", too_long, (), None),
            ("expected JSON from .*, got <html>", lambda _: (200, "<html>"), (), None),
            ('usage.prompt_tokens, got {"error": "busy"}', lambda _: (200, {"error": "busy"}), (), None),
            ("v2/models answered 404: No such page", knowing, (), f"{self.url}/v2"),
            ("expected a URL such as", knowing, (), "localhost:8000"),
            ("--presses: expected none with --server", knowing, ("--presses", "Knorm"), None),
        ):
            self.server.respond = respond
            with self.assertRaises(SystemExit) as caught:
                self.needle(*arguments, url=url)
            self.assertRegex(caught.exception.code, pattern)
