"""Between the user and the engine: prompts become checked requests, and tokens become outputs."""
