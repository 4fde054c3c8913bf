"""The engines that can be timed. Each runs some jobs, and says how many seconds that took."""

import time
from collections.abc import Callable
from typing import Any

from ferrule.api.llm import LLM
from ferrule.api.sampling_params import SamplingParams
from ferrule.text.prompts import TokensPrompt

from .workloads import Job, Timed, Workload

Contender = Callable[[Workload, list[Job]], Timed]


def time_ferrule(llm: LLM, workload: Workload, jobs: list[Job]) -> Timed:
    prompts = [TokensPrompt(prompt_token_ids=job.prompt_ids) for job in jobs]
    params = [
        SamplingParams(
            n=workload.n,
            temperature=workload.temperature,
            top_p=workload.top_p,
            logprobs=workload.logprobs,
            max_tokens=job.max_tokens,
            ignore_eos=True,
        )
        for job in jobs
    ]
    began = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    num_made = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
    if num_made != workload.num_generated(jobs):
        raise RuntimeError(
            f"workload {workload.name!r} made {num_made} tokens of {workload.num_generated(jobs)}: "
            f"a sample failed, or max_model_len={llm.llm_engine.max_model_len} cut it short"
        )
    return Timed(seconds, [list(output.outputs[0].token_ids) for output in outputs])


class Transformers:
    """Plain `generate`, as most programs call it: one batch, padded to its longest member."""

    def __init__(self, options: dict[str, Any], dtype: str) -> None:
        import torch
        import transformers

        self._device = torch.accelerator.current_accelerator(check_available=True)
        hub = {
            "revision": options.get("revision"),
            "cache_dir": options.get("download_dir"),
            "token": options.get("hf_token"),
            "trust_remote_code": False,
        }
        overrides = options.get("hf_overrides") or {}
        config = transformers.AutoConfig.from_pretrained(options["model"], **hub, **overrides)
        models: Any = transformers.AutoModelForCausalLM
        if options.get("load_format") == "dummy":
            with self._device or torch.get_default_device():
                model = models.from_config(config, dtype=getattr(torch, dtype))
        else:
            model = models.from_pretrained(options["model"], config=config, dtype=dtype, **hub)
        self._model = model.to(self._device).eval()
        self._model.generation_config = transformers.GenerationConfig(pad_token_id=0)  # no EOS
        self.device = str(self._model.device)

    def __call__(self, workload: Workload, jobs: list[Job]) -> Timed:
        import torch

        width = max(len(job.prompt_ids) for job in jobs)
        padded = [[0] * (width - len(job.prompt_ids)) + job.prompt_ids for job in jobs]
        max_tokens = max(job.max_tokens for job in jobs)
        sampling = {"temperature": workload.temperature, "top_p": workload.top_p, "top_k": 0}
        began = time.perf_counter()
        token_ids = torch.tensor(padded, device=self._device)
        made = self._model.generate(
            token_ids,
            attention_mask=token_ids != 0,
            max_new_tokens=max_tokens,
            num_return_sequences=workload.n,
            do_sample=workload.temperature > 0,
            **(sampling if workload.temperature else {}),
        ).tolist()
        seconds = time.perf_counter() - began
        if len(made[0]) != width + max_tokens:
            raise RuntimeError(f"transformers stopped early on workload {workload.name!r}")
        rows = zip(made[:: workload.n], jobs, strict=True)
        return Timed(seconds, [row[width : width + job.max_tokens] for row, job in rows])
