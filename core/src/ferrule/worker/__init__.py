"""The one runner: it loads a model on a backend and executes steps."""
