import enum

import torch


class RotaryPosEmbeddingMode(enum.Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def apply_rotary_pos_emb(p, *args):
    cos, sin, position_ids, offset, mode = args
    if position_ids is not None or offset:
        raise NotImplementedError("the stand-in takes angles that are gathered already")
    dtype = torch.float32 if torch.float32 in (p.dtype, cos.dtype, sin.dtype) else p.dtype
    return torch.ops.hpu.rotary_pos_embedding(p.to(dtype), sin.to(dtype), cos.to(dtype), mode.value)


class FusedSDPA(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx,
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
        return_dropout_mask=False,
        return_attn_probs=False,
    ):
        modes = ("none", "fast", "fp32") if q.dtype == torch.bfloat16 else ("none",)
        if softmax_mode.lower() not in modes:
            raise ValueError(f"softmax_mode {softmax_mode!r} is not for {q.dtype}")
        if is_causal and attn_mask is not None:
            raise ValueError("a mask and is_causal do not go together")
        if dropout_p or valid_seq_len is not None or return_dropout_mask or return_attn_probs:
            raise NotImplementedError("the stand-in has no dropout, lengths or further results")
        return torch.ops.hpu.sdpa_fwd(q, k, v, attn_mask, scale, is_causal)
