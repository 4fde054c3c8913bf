"""Speculative decoding: guess a sequence's next tokens, and check them all in one step.

A sampled token depends only on the logits, the seed and the position. So a step samples after
each token of a draft as it would have in turn, and the tokens up to the first that differs from the
draft are the very tokens of plain decoding. Nothing here changes an output, only how soon it comes.
"""
