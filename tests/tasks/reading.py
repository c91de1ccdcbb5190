"""Examples as a solver gets them: the words that `sample` prints."""

import numpy as np


def as_words(task, tokens, labels):
    lines = [line.split()[1:] for line in task.render(tokens, labels).splitlines()]
    return [[word for line in lines[start::2] for word in line] for start in (0, 1)]


def examples(task, difficulty, count, training=False):
    batch = task.sample(np.random.default_rng(difficulty), count, difficulty, training=training)
    return [as_words(task, x, y) for x, y in zip(batch.tokens, batch.labels, strict=True)]
