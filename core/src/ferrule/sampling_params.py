"""vLLM's module path for these names."""

from ferrule.api.sampling_params import RequestOutputKind, SamplingParams
from ferrule.api.structured_outputs import GuidedDecodingParams, StructuredOutputsParams

__all__ = ["GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
