"""The Triton kernels, and the parts of a backend that every GPU shares.

This is no distribution. Each GPU backend links it into its own package, so imports are relative.
"""
