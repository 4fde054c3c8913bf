"""Texts a second, and one text's latency, beside sentence-transformers and ONNX Runtime.

    python benchmarks/embeddings.py --tokens 50 512 --texts 100000 10000
    python benchmarks/embeddings.py --model cross-encoder/ms-marco-MiniLM-L6-v2 --rerank
    python benchmarks/embeddings.py --contenders ferrule ferrule-http --url http://127.0.0.1:8000

All get the same texts in the same dtype, each in a process of its own, and pay for tokenising. Each
rival runs at the best of several batch sizes. `--url` adds a running server, such as vLLM's.
ONNX Runtime needs `--onnx`, a file or `owner/model` with onnx/model.onnx, and runs float32 on the
CPU. The last column is the least cosine with the first contender's results.
"""

import argparse
import base64
import http.client
import itertools
import json
import multiprocessing
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from urllib.parse import urlsplit

import numpy as np

WORDS = "the of and to in is was for on as with by at from that his it an are which time".split()  # noqa: SIM905
QUERY = "what is the time"


def make_texts(count, num_tokens):
    """Each word is a token. Lengths vary from three quarters to all, less the query and marks."""
    draw, most = random.Random(0), num_tokens - 8
    return [
        " ".join(draw.choices(WORDS, k=draw.randint(most * 3 // 4, most))) for _ in range(count)
    ]


def ferrule(args, stack):
    from ferrule import LLM

    options = {"dtype": args.dtype, "device": args.device, "max_model_len": max(args.tokens)}
    llm = stack.enter_context(LLM(args.model, **options))
    call = partial(llm.score, QUERY) if args.rerank else llm.embed
    return [lambda texts: np.stack([each.outputs.array for each in call(texts, use_tqdm=False)])]


def ferrule_http(args, stack):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--port={port}", f"--dtype={args.dtype}", f"--device={args.device}"]
    flags += [f"--max-model-len={max(args.tokens)}", "--disable-uvicorn-access-log"]
    server = subprocess.Popen([sys.executable, "-m", "ferrule", "serve", args.model, *flags])
    stack.callback(server.wait)
    stack.callback(server.terminate)
    while server.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return served(args, stack, f"http://127.0.0.1:{port}")
        time.sleep(0.2)
    raise RuntimeError("the server did not start")


def served(args, stack, url=None):
    pool = stack.enter_context(ThreadPoolExecutor(args.clients))

    def post(path, **body):
        with closing(http.client.HTTPConnection(urlsplit(url or args.url).netloc)) as connection:
            connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
            reply = connection.getresponse()
            if reply.status != 200:
                raise RuntimeError(reply.read().decode())
            return json.load(reply)["data"]

    def ask(texts):
        if args.rerank:
            return [[each["score"]] for each in post("/score", text_1=QUERY, text_2=texts)]
        data = post("/v1/embeddings", input=texts, encoding_format="base64")
        return [np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in data]

    def run(texts):
        size = args.request_size
        batches = [texts[start : start + size] for start in range(0, len(texts), size)]
        return np.concatenate(list(pool.map(ask, batches)))

    return [run]


def sentence_transformers(args, stack):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    kind = CrossEncoder if args.rerank else SentenceTransformer
    model = kind(args.model, device=args.device, model_kwargs={"dtype": args.dtype})
    model.max_seq_length = max(args.tokens)

    def run(size, texts):
        if args.rerank:
            return model.predict([(QUERY, text) for text in texts], batch_size=size)[:, None]
        return model.encode(texts, batch_size=size)

    return [partial(run, size) for size in args.batch_sizes]


def onnx_runtime(args, stack):
    """Texts are sorted by length, as sentence-transformers sorts them. It pools by the mean."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    path = args.onnx if os.path.isfile(args.onnx) else hf_hub_download(args.onnx, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_pretrained(args.model)
    tokenizer.no_truncation()
    tokenizer.enable_padding()
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

    def step(texts):
        encodings = tokenizer.encode_batch_fast(
            [(QUERY, x) for x in texts] if args.rerank else texts
        )
        inputs = {
            each.name: np.array([getattr(x, fields[each.name]) for x in encodings], np.int64)
            for each in session.get_inputs()
        }
        output, mask = session.run(None, inputs)[0], inputs["attention_mask"].astype(np.float32)
        return output if args.rerank else (mask[:, None] @ output)[:, 0] / mask.sum(1)[:, None]

    def run(size, texts):
        order = np.argsort(list(map(len, texts)))
        batches = (order[start : start + size] for start in range(0, len(texts), size))
        return np.concatenate([step([texts[i] for i in each]) for each in batches])[order.argsort()]

    return [partial(run, size) for size in args.batch_sizes]


CONTENDERS = {
    "ferrule": ferrule,
    "ferrule-http": ferrule_http,
    "sentence-transformers": sentence_transformers,
    "onnx-runtime": onnx_runtime,
    "url": served,
}


def seconds(run, texts):
    began = time.perf_counter()
    run(texts)
    return time.perf_counter() - began


def measure(name, args):
    """For each length: texts a second, one text's milliseconds, and a sample of results."""
    results = []
    with ExitStack() as stack:
        runs = CONTENDERS[name](args, stack)
        for num_tokens, count in zip(args.tokens, itertools.cycle(args.texts)):
            texts = make_texts(count, num_tokens)
            sample, trial = runs[0](texts[:16]).astype(np.float32), texts[: -(-count // 4)][:2048]
            best = min(runs, key=lambda run: seconds(run, trial))  # a warm-up too
            latency = statistics.median(seconds(best, [text]) for text in texts[:21])
            results.append((len(texts) / seconds(best, texts), 1e3 * latency, sample))
    return results


def least_cosine(got, expected, are_scores):
    a, b = (x.T if are_scores else x for x in (got, expected))
    return ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--rerank", action="store_true", help="score each text against a query")
    add("--device", default="cpu")
    add("--dtype", default="float32")
    add("--texts", type=int, nargs="+", default=[1000, 80], help="how many, for each length")
    add("--tokens", type=int, nargs="+", default=[50, 512], help="the longest text's")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS)[:3])
    add("--batch-sizes", type=int, nargs="+", default=[8, 32, 128, 512], help="the rivals'")
    add("--onnx", help="such as Xenova/all-MiniLM-L6-v2")
    add("--url", help="of a running server with the same model")
    add("--clients", type=int, default=8, help="requests at once, over HTTP")
    add("--request-size", type=int, default=256, help="texts in a request, over HTTP")
    args = parser.parse_args()
    names = [*args.contenders, *["onnx-runtime"] * bool(args.onnx), *["url"] * bool(args.url)]

    table = {}
    for name in dict.fromkeys(names):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            table[name] = process.submit(measure, name, args).result()
    print(f"{'contender':<22}{'tokens':>7}{'texts/s':>11}{'one, ms':>10}{'cosine':>10}")
    for name, results in table.items():
        rows = zip(args.tokens, results, table[names[0]], strict=True)
        for num_tokens, (rate, latency, sample), (*_, first) in rows:
            cosine = least_cosine(sample, first, args.rerank)
            print(f"{name:<22}{num_tokens:>7}{rate:>11,.0f}{latency:>10.2f}{cosine:>10.6f}")


if __name__ == "__main__":
    main()
