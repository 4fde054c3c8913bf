"""transformers as a second front end: its own code for a model becomes a graph like the zoo's.

`survey` reads what the model asks of its attention. `tracer` then runs it on one token, and
`translate` turns that trace into ops, which `gate` compares with a plain forward pass. None of this
reads a weight. A model that fails there runs whole, as one op: see `unrecorded`.
"""
