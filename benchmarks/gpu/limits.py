"""The most tokens a second that an H100 allows, with 16-bit weights and cache.

A prompt costs its arithmetic. A decode step costs the longer of reading the weights and
multiplying by them, and then reads each context, a shared prompt only once. All else is free.
"""

import numpy as np

BYTES_PER_SECOND = 3.14e12  # measured reads
FLOPS = 686e12  # measured bf16 products, sustained


def tokens_per_second(config, workload):
    width, layers, heads = (
        config[name] for name in ("hidden_size", "num_hidden_layers", "num_attention_heads")
    )
    kv_width = width // heads * config.get("num_key_value_heads", heads)
    mlp = config["intermediate_size"] * (2 if config["model_type"] == "gpt_neox" else 3)
    layer_weights = layers * width * (2 * width + 2 * kv_width + mlp)
    all_weights = layer_weights + width * config["vocab_size"]
    read_key = 4 * layers * kv_width / BYTES_PER_SECOND
    meet_key = 4 * layers * width / FLOPS

    jobs = workload.jobs(0)
    prompts = np.array([len(job.prompt_ids) for job in jobs])
    steps = np.arange(1, max(job.max_tokens for job in jobs))[:, None]
    is_running = steps < [job.max_tokens for job in jobs]
    num_rows = workload.n * is_running.sum(1)
    contexts = prompts * max(read_key, workload.n * meet_key) + workload.n * steps * read_key
    seconds = (
        (2 * layer_weights * prompts / FLOPS + meet_key * prompts**2 / 2).sum()
        + (2 * all_weights * np.maximum(1 / BYTES_PER_SECOND, num_rows / FLOPS)).sum()
        + (contexts * is_running).sum()
    )
    return workload.num_counted(jobs) / seconds
