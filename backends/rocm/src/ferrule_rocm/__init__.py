"""Ferrule on AMD GPUs. `_gpu` is a link to backends/triton, which the wheel takes a copy of."""
