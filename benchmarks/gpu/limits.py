"""The most tokens a second that an H100 allows, with 16-bit weights and cache.

A prompt costs its arithmetic. A decode step costs the longer of reading the weights and
multiplying by them, and then reads each context, a shared prompt only once. All else is free.
Of a mixture of experts, a step reads only those that its tokens pick.
"""

import numpy as np

BYTES_PER_SECOND = 3.14e12  # measured reads
FLOPS = 686e12  # measured bf16 matmuls, sustained


def tokens_per_second(config, workload, experts_read=None):
    """`experts_read` is the mean for a layer in a decode step. Without it, picks are uniform."""
    width, layers, heads = (
        config[name] for name in ("hidden_size", "num_hidden_layers", "num_attention_heads")
    )
    head_dim = config.get("head_dim", width // heads)
    q_width, kv_width = head_dim * heads, head_dim * config.get("num_key_value_heads", heads)
    num_experts, num_active = config.get("num_experts", 1), config.get("num_experts_per_tok", 1)
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    expert = layers * width * inner * (2 if config["model_type"] == "gpt_neox" else 3)
    common = layers * width * (2 * q_width + 2 * kv_width + config.get("num_experts", 0))
    layer_weights, head = common + num_active * expert, width * config["vocab_size"]
    read_key = 4 * layers * kv_width / BYTES_PER_SECOND
    meet_key = 4 * layers * q_width / FLOPS

    jobs = workload.jobs(0)
    prompts = np.array([len(job.prompt_ids) for job in jobs])
    steps = np.arange(1, max(job.max_tokens for job in jobs))[:, None]
    is_running = steps < [job.max_tokens for job in jobs]
    num_rows = workload.n * is_running.sum(1)
    num_read = experts_read or num_experts * (1 - (1 - num_active / num_experts) ** num_rows)
    reading = 2 * (common + num_read * expert + head) / BYTES_PER_SECOND
    contexts = prompts * max(read_key, workload.n * meet_key) + workload.n * steps * read_key
    seconds = (
        (2 * layer_weights * prompts / FLOPS + meet_key * prompts**2 / 2).sum()
        + np.maximum(reading, 2 * (layer_weights + head) * num_rows / FLOPS).sum()
        + (contexts * is_running).sum()
    )
    return workload.num_counted(jobs) / seconds
