"""The OpenAI-compatible API. `service` answers requests, and `app` puts it behind HTTP."""
