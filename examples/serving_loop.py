"""A serving loop that replaces FastDeploy's penalty op, softmax and sampler with one call of `sample_tokens`.

The state has FastDeploy's names. The model is a table of logits for each last token, to stay small.
"""

import numpy as np
import paddle

import fastdeploy_ops as ops

VOCAB = 1000
END = 0
MOST_TOKENS = 12
MODEL = 3 * np.random.default_rng(0).standard_normal((VOCAB, VOCAB), np.float32)
# A request's last prompt token, seed, temperature, top_p and repetition penalty.
Request = tuple[int, int, float, float, float]


def serve(requests: list[Request]) -> list[list[int]]:
    last_tokens, seeds, *settings = zip(*requests, strict=True)
    seed = paddle.to_tensor(seeds, "int64")
    temperature, top_p, penalty_score = (paddle.to_tensor(own, "float32") for own in settings)
    pre_ids = np.full((len(requests), MOST_TOKENS), -1)
    step_idx = np.zeros(len(requests), np.int64)
    stop_flags = np.zeros(len(requests), bool)
    next_tokens = np.array(last_tokens)

    while not stop_flags.all():
        logits = paddle.to_tensor(MODEL[next_tokens])
        # A request's count of tokens is its position, so its draws do not depend on the batch.
        result = ops.sample_tokens(
            logits,
            seed,
            paddle.to_tensor(step_idx),
            temperature=temperature,
            top_p=top_p,
            repetition_penalty=penalty_score,
            history=paddle.to_tensor(pre_ids),
        )
        next_tokens = result.tokens.numpy()
        running = np.flatnonzero(~stop_flags)
        pre_ids[running, step_idx[running]] = next_tokens[running]
        step_idx[running] += 1
        stop_flags |= (next_tokens == END) | (step_idx == MOST_TOKENS)
    return [row[:count].tolist() for row, count in zip(pre_ids, step_idx, strict=True)]


if __name__ == "__main__":
    batch: list[Request] = [(5, 1, 0.8, 0.9, 1.1), (5, 2, 0.8, 0.9, 1.1), (7, 3, 0.0, 1.0, 1.3)]
    together = serve(batch)
    print(*together, sep="\n")
    assert together == [serve([request])[0] for request in batch]
    print("Each request got the same tokens alone as in the batch.")
