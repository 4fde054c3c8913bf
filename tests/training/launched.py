"""Each process under torchrun: `python -m tests.training.launched OLD NEW TENSOR_SIZE`."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from ferrule import SamplingParams
from tests.training.policies import PROMPTS, Policy, answers

SAMPLED = SamplingParams(n=2, max_tokens=6, logprobs=0, ignore_eos=True)


def main(old, new, size):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo")  # as a trainer has
    options = {"tensor_parallel_size": size, "seed": rank // size}
    with old.start(distributed_executor_backend="external_launcher", **options) as llm:
        results = {"old": answers(llm), "sampled": answers(llm, params=SAMPLED)}
        if size > 1:
            with pytest.raises(RuntimeError, match=r"different requests; .* make the same calls"):
                answers(llm, PROMPTS[rank % 2])
        llm.sleep(level=2)
        llm.update_weights(new.tensors)
        llm.wake_up()
        results["new"] = answers(llm)
    dist.barrier()
    (old.folder / f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*(Policy(Path(each)) for each in sys.argv[1:3]), int(sys.argv[3]))
