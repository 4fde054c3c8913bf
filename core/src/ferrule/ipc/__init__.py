"""Child processes, and typed messages to them."""
