"""All that a backend package imports from Ferrule.

Names load on first use, so a plugin's entry point can describe itself without importing torch.
"""

from typing import TYPE_CHECKING

from ferrule._lazy import lazy_exports

if TYPE_CHECKING:
    from .adapters import AdaptedLinear as AdaptedLinear
    from .adapters import AdaptedMLP as AdaptedMLP
    from .attention import Attention as Attention
    from .base import Backend as Backend
    from .batch import Batch as Batch
    from .block_formats import BLOCK_FORMATS as BLOCK_FORMATS
    from .collectives import Collectives as Collectives
    from .experts import Experts as Experts
    from .graphs import Graphs as Graphs
    from .graphs import Program as Program
    from .layers import MLP as MLP
    from .layers import AllReduce as AllReduce
    from .layers import Block as Block
    from .layers import Decoder as Decoder
    from .layers import Embedding as Embedding
    from .layers import JoinedLinear as JoinedLinear
    from .layers import Linear as Linear
    from .layers import Norm as Norm
    from .layers import SelfAttention as SelfAttention
    from .layers import Weight as Weight
    from .layout import SPARE_BLOCK as SPARE_BLOCK
    from .layout import Layout as Layout
    from .layout import Plan as Plan
    from .layout import SharedPrefix as SharedPrefix
    from .layout import padded as padded
    from .memory import Memory as Memory
    from .plugin import API_VERSION as API_VERSION
    from .plugin import BackendRecord as BackendRecord
    from .plugin import Unavailable as Unavailable
    from .plugin import hookimpl as hookimpl
    from .sampling import NO_TOKEN as NO_TOKEN
    from .sampling import Sampler as Sampler
    from .sampling import Samples as Samples
    from .sampling import Sampling as Sampling
    from .sampling import SamplingStages as SamplingStages
    from .sampling import gumbel_noise as gumbel_noise
    from .setup import Options as Options
    from .setup import Placement as Placement
    from .setup import Setup as Setup
    from .shapes import Buckets as Buckets
    from .shapes import Shape as Shape
    from .shapes import StepLimits as StepLimits
    from .specs import AdaptedLinearSpec as AdaptedLinearSpec
    from .specs import AllReduceSpec as AllReduceSpec
    from .specs import AttentionSpec as AttentionSpec
    from .specs import BlockSpec as BlockSpec
    from .specs import CacheSpec as CacheSpec
    from .specs import DecoderSpec as DecoderSpec
    from .specs import EmbeddingSpec as EmbeddingSpec
    from .specs import ExpertsSpec as ExpertsSpec
    from .specs import LinearSpec as LinearSpec
    from .specs import MLPSpec as MLPSpec
    from .specs import NormSpec as NormSpec
    from .specs import RotarySpec as RotarySpec
    from .transfers import Transfers as Transfers

__all__, __getattr__, __dir__ = lazy_exports(
    __name__,
    {
        ".adapters": "AdaptedLinear AdaptedMLP",
        ".attention": "Attention",
        ".base": "Backend",
        ".batch": "Batch",
        ".block_formats": "BLOCK_FORMATS",
        ".collectives": "Collectives",
        ".experts": "Experts",
        ".graphs": "Graphs Program",
        ".layers": "MLP AllReduce Block Decoder Embedding JoinedLinear Linear Norm "
        "SelfAttention Weight",
        ".layout": "SPARE_BLOCK Layout Plan SharedPrefix padded",
        ".memory": "Memory",
        ".plugin": "API_VERSION BackendRecord Unavailable hookimpl",
        ".sampling": "NO_TOKEN Sampler Samples Sampling SamplingStages gumbel_noise",
        ".setup": "Options Placement Setup",
        ".shapes": "Buckets Shape StepLimits",
        ".specs": "AdaptedLinearSpec AllReduceSpec AttentionSpec BlockSpec CacheSpec DecoderSpec "
        "EmbeddingSpec ExpertsSpec LinearSpec MLPSpec NormSpec RotarySpec",
        ".transfers": "Transfers",
    },
)
