"""vLLM's module path for these names."""

from ferrule.api.sampling_params import RequestOutputKind, SamplingParams
from ferrule.api.structured_outputs import StructuredOutputsParams

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
