"""Whole rows of logprobs, from Ferrule and from transformers."""

from contextlib import closing

import numpy as np
import torch

from ferrule.backend import Options
from ferrule.conformance.driver import complete, new_engine
from ferrule.scheduling.request import Request
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import SamplerSettings, WorkerConfig
from ferrule.worker.worker import Worker


def small_worker(folder, device, **settings):
    """For `with`. It is small enough for many to share a device, and it reports whole rows."""
    flags = ("enforce_eager", "deterministic", "fp8_cache")
    options = Options(memory_utilization=0.15, **{f: settings.pop(f, False) for f in flags})
    settings = {
        "dtype": "float32",
        "max_model_len": 256,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 128,
        "max_logprobs": -1,
        "num_blocks": 64,
        "show_progress": False,
        **settings,
    }
    source = ModelSource(str(folder))
    return closing(Worker(WorkerConfig(source=source, device=device, options=options, **settings)))


def greedy_completions(worker, prompts, max_tokens):
    """Each has a row for every token that went through the model, the prompt's included."""
    requests = [
        Request(
            request_id=str(index),
            prompt_ids=np.array(prompt, np.int32),
            settings=SamplerSettings(temperature=0),
            max_tokens=max_tokens,
            logprobs=worker.info.vocab_size,
            prompt_logprobs=worker.info.vocab_size,
        )
        for index, prompt in enumerate(prompts)
    ]
    return complete(new_engine(worker), requests)


def rows_of(completions):
    return torch.from_numpy(np.stack([row for each in completions for row in each.rows])).double()


@torch.no_grad()
def transformers_rows(folder, completions, dtype, *, run_on="cpu", **overrides):
    """What transformers gives for the same tokens, one sequence at a time."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **overrides).to(run_on)
    inputs = [torch.tensor([each.input_ids], device=run_on) for each in completions]
    logits = torch.cat([model(token_ids, use_cache=False).logits[0] for token_ids in inputs])
    return logits.double().log_softmax(-1).cpu()


def random_prompts(vocab_size, *lengths):
    random = np.random.default_rng(0)
    return [random.integers(vocab_size, size=length).tolist() for length in lengths]
