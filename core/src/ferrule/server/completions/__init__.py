"""OpenAI's Completions and Chat Completions, with vLLM's `/tokenize` and `/detokenize`."""
