"""One engine over several processes: the ranks of a model, replicas of it, and Ray."""
