"""Each kernel, with the function that launches it.

A variant may depend on the model, never on a step: a step's sizes, and the views into its upload,
which have any alignment, are listed in `do_not_specialize`.
"""
