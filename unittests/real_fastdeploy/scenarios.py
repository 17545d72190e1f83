"""A server is asked scenarios. Each is a list of batches, and a batch's requests are sent at once."""

import zlib

import numpy as np

from unittests.real_fastdeploy.family_models import IMAGE, PATCH
from unittests.real_fastdeploy.models import BEGIN, UNKNOWN, text_of

# FastDeploy 2.3 never schedules a prompt that leaves fewer than two blocks of the model's length.
BLOCK, CHUNK, SLOTS, BLOCKS, MAX_LENGTH = 64, 64, 4, 9, 320
SAMPLED = (
    {"top_k": 3, "top_p": 1.0},
    {"top_p": 0.4, "temperature": 0.8},
    {"top_p": 1.0, "min_p": 0.3},
    {"top_k": 8, "top_p": 0.6, "temperature": 1.5},
)


def request(prompt, max_tokens, **settings):
    """A request is greedy by default. Before 2.6 a temperature of 0 becomes 1, so top-p says that."""
    return {"prompt": prompt, "max_tokens": max_tokens, "temperature": 1.0, "top_p": 0.0} | settings


class Scenarios:
    """No two scenarios share a prompt's start, so only one that means to hits the prefix cache."""

    def __init__(self, model):
        self.model, self.rng = model, None

    def batches(self, name):
        self.rng = np.random.RandomState(zlib.crc32(name.encode()))
        return getattr(self, name)()

    def _prompt(self, length):
        return self.rng.randint(UNKNOWN, size=length).tolist()

    def short(self):
        """The recordings take their attention calls from here, since these are small."""
        return [[request(self._prompt(3), 5)]]

    def greedy(self):
        """There are more requests than slots, and some cross into a second block."""
        sizes = (1, 9), (7, 1), (20, 24), (60, 12), (33, 2), (64, 6), (5, 17)
        return [[request(self._prompt(length), count) for length, count in sizes]]

    def penalties(self):
        prompt = self._prompt(12)
        penalized = request(self._prompt(12), 24, frequency_penalty=0.5, presence_penalty=-2.0)
        return [[penalized, request(prompt, 12, bad_words_token_ids=self.model.continuation(prompt, 2))]]

    def repetition_penalty(self):
        return [[request(self._prompt(40), 24, repetition_penalty=1.6)]]

    def _reusing_slots(self, stop_at):
        """Two more requests take a stopped one's slot: beside running ones, and then on an idle server."""
        batches = []
        for end in (4, 7):
            prompt = self._prompt(6)
            stopping = request(prompt, 24, **stop_at(self.model.continuation(prompt, end)))
            running = [request(self._prompt(5), 36) for _ in range(SLOTS - 1)]
            later = [request(self._prompt(length), 5) for length in (4, 9, 3, 8)]
            batches += [[stopping, *running, *later[:2]], [stopping], later[2:3], later[3:]]
        return batches

    def stop_strings(self):
        return self._reusing_slots(lambda tokens: {"stop": [text_of(tokens[-2:])]})

    def stop_tokens(self):
        return self._reusing_slots(lambda tokens: {"stop_token_ids": tokens[-1:]})

    def chunks(self):
        return [[request(self._prompt(5), 30), request(self._prompt(2 * CHUNK + 21), 8)]]

    def preemption(self, lengths=(20, 23, 29)):
        """The cache has room for only one of these, which grow to the model's full length.

        The last two are sampled, with penalties, and then run again alone.
        """
        greedy, *others = (request(self._prompt(length), MAX_LENGTH - length) for length in lengths)
        settings = {"top_k": 12, "top_p": 0.9, "frequency_penalty": 0.03, "presence_penalty": 0.5}
        sampled = [asked | settings | {"seed": seed} for seed, asked in enumerate(others)]
        return [[greedy, *sampled], *([alone] for alone in sampled)]

    def pressed_preemption(self):
        return self.preemption((70, 66, 81))

    def long_prompts(self):
        """The first is too short for a press. Others end at a block's edge, or with a chunk of one token."""
        sizes = (39, 12), (40, 12), (128, 20), (129, 70), (200, 30), (MAX_LENGTH - 9, 9)
        return [[request(self._prompt(length), count)] for length, count in sizes]

    def traffic(self):
        lengths = self.rng.randint(10, 250, 24)
        return [
            [request(self._prompt(n), int(self.rng.randint(1, min(MAX_LENGTH - n, 110)))) for n in lengths]
        ]

    def crowd(self):
        return [[request(self._prompt(2000), 100) for _ in range(48)]]

    def chats(self):
        """They share a system prompt of more than a block. `opening` is for the judge."""
        system, first, second = (self._prompt(length) for length in (BLOCK + 20, 120, 150))

        def chat(user):
            texts = {"system": text_of(system), "user": text_of(user)}
            messages = [{"role": role, "content": text} for role, text in texts.items()]
            return request([BEGIN, *system, BEGIN, *user], 12, messages=messages, opening=len(system) + 2)

        return [[chat(first)], [chat(first)], [chat(second)]]

    def long_drafts(self):
        return [[request(self._prompt(length), 60) for length in (130, 90)]]

    def guided(self):
        """Grammars let tokens come from three sets in turn, beside a free request. Some are preempted."""
        sets = [list(range(first, first + 40)) for first in (10, 90, 170)]
        settings = {"top_p": 0.9, "logprobs": 3, "token_sets": sets}
        regex = "(" + "".join(f"[{text_of(tokens)}]" for tokens in sets) + "){99}"
        guided = [
            request(self._prompt(length), 200, seed=length, regex=regex, **settings)
            for length in (20, 23, 29)
        ]
        return [[*guided, request(self._prompt(5), 30, logprobs=3)]]

    def images(self):
        """The first two differ only in their pixels. The last has two images, and several chunks."""

        def with_images(texts, *grids):
            images = [
                self.rng.randint(256, size=(2 * PATCH * rows, 2 * PATCH * columns, 3))
                for rows, columns in grids
            ]
            prompt = [*texts[0]]
            for (rows, columns), text in zip(grids, texts[1:], strict=True):
                prompt += [IMAGE] * (rows * columns) + text
            pixels = [image.tolist() for image in images]
            return request(prompt, 8, logprobs=3, images=pixels, texts=[*map(text_of, texts)])

        short, long = [self._prompt(3), self._prompt(1)], [self._prompt(length) for length in (50, 2, 30)]
        return [[with_images(short, (2, 3)), with_images(short, (2, 3))], [with_images(long, (4, 5), (3, 2))]]

    def _sharing(self):
        shared = self._prompt(2 * BLOCK)
        return [[request(shared + self._prompt(length), 8)] for length in (5, 9)]

    def prefix_hit(self):
        return self._sharing()

    def host_cache(self):
        """The requests in between push the shared blocks out to the host."""
        first, second = self._sharing()
        return [first, *([request(self._prompt(2 * BLOCK + 1), 2)] for _ in range(BLOCKS // 2 + 1)), second]

    def sampled(self):
        return [[request(self._prompt(8), 32, seed=seed, **filters) for seed, filters in enumerate(SAMPLED)]]

    def logprobs(self):
        greedy = [request(self._prompt(length), 10, logprobs=4) for length in (3, 11)]
        without_top_p = request(self._prompt(6), 12, logprobs=4, seed=1, top_k=6, top_p=1.0)
        # FastDeploy 2.6 has another sampler for a batch in which no request has a top-p.
        return [[*greedy, without_top_p], [without_top_p]]

    def chunk_logprobs(self):
        return [[request(self._prompt(CHUNK + 9), 6, logprobs=4)]]

    def drafts(self):
        """Each prompt ends as it began, so that an n-gram finds what the model may say next."""
        starts = [self._prompt(3) for _ in range(3)]
        return [[request([*start, *self.model.continuation(start, 20), *start], 24) for start in starts]]

    def drafts_with_logprobs(self):
        return [[asked | {"logprobs": 3} for asked in batch] for batch in self.drafts()]
