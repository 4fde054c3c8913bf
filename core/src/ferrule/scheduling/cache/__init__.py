"""The KV cache's blocks: who holds them, and which prefixes they contain."""
