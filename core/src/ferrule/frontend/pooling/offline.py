"""Running a call's parts on an engine in this process."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from ferrule.scheduling.pooling import AnyPoolingEngine
from ferrule.worker.texts import Floats, Texts

from .calls import PoolingInputs
from .parts import Finished, Part

_job_ids = map(str, itertools.count())


def run_parts(
    engine: AnyPoolingEngine, inputs: PoolingInputs, parts: Iterable[Part]
) -> Iterator[Finished]:
    """In their order. A thread tokenises ahead, while the engine works on those before."""
    running: deque[tuple[str, Part, Texts]] = deque()
    results: dict[str, Floats] = {}

    def oldest() -> Finished:
        job_id, part, texts = running.popleft()
        while job_id not in results:
            results.update(engine.pool())
        return inputs.finish(part, texts, results.pop(job_id))

    for part, texts in _encoded(inputs, iter(parts), inputs.window):
        running.append((job_id := next(_job_ids), part, texts))
        engine.add_texts(job_id, texts)
        if len(running) >= inputs.window:
            yield oldest()
    while running:
        yield oldest()


def _encoded(
    inputs: PoolingInputs, parts: Iterator[Part], depth: int
) -> Iterator[tuple[Part, Texts]]:
    """The first needs no thread, so a call of one part starts none."""
    if (first := next(parts, None)) is None:
        return
    yield first, inputs.encode(first)
    ahead: deque[tuple[Part, Future[Texts]]] = deque()
    pool = ThreadPoolExecutor(2, "ferrule-tokenize")
    try:
        while True:
            more = itertools.islice(parts, depth - len(ahead))
            ahead.extend((part, pool.submit(inputs.encode, part)) for part in more)
            if not ahead:
                return
            part, texts = ahead.popleft()
            yield part, texts.result()
    finally:
        pool.shutdown(cancel_futures=True)
