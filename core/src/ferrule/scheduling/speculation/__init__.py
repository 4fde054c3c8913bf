"""Speculative decoding: guess a sequence's next tokens, and check them all in one step.

A draw depends only on the logits, the seed and the position. So a step draws after each token of
a draft as it would have in turn, and the draws up to the first that differs from the draft are
the very tokens of plain decoding. Nothing here can change an output, only how soon it comes.
"""
