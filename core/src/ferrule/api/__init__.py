"""The Python API: arguments, sampling parameters, outputs, `LLMEngine` and `LLM`."""
