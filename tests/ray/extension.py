"""A worker extension that tells how its rank holds the experts."""

from ferrule.backend import ExpertMLPSpec


class Experts:
    def experts_held(self):
        """Their number, and their inner size."""
        specs = (work.spec for node in self._runner.model.graph.nodes for work in node.work)
        spec = next(each for each in specs if isinstance(each, ExpertMLPSpec))
        return [spec.num_experts, spec.inner_size]
