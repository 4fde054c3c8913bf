"""What Gluon has renamed between the releases that the kernels take."""

from triton.experimental.gluon.language.nvidia.hopper import async_copy

# Triton 3.9 has only the first name, and 3.6 only the second.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
