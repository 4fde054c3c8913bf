"""A stand-in for the parts of Intel's bridge that serving uses, under their real signatures."""
