"""What turns a recorded graph into the one that a rank runs. Each pass rewrites an `Editor`."""
