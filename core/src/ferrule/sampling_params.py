"""vLLM's module path for these names."""

from ferrule.api.beam_search import BeamSearchParams
from ferrule.api.sampling_params import RequestOutputKind, SamplingParams
from ferrule.api.structured_outputs import StructuredOutputsParams

__all__ = ["BeamSearchParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
