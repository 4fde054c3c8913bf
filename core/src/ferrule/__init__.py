"""Ferrule: a language-model inference engine for any chip.

Names load on first use, so importing this package imports neither torch nor transformers.
"""

from typing import TYPE_CHECKING

from ._lazy import lazy_exports

if TYPE_CHECKING:
    from .api.async_llm import AsyncLLMEngine as AsyncLLMEngine
    from .api.engine_args import AsyncEngineArgs as AsyncEngineArgs
    from .api.engine_args import EngineArgs as EngineArgs
    from .api.llm import LLM as LLM
    from .api.llm_engine import LLMEngine as LLMEngine
    from .api.outputs import CompletionOutput as CompletionOutput
    from .api.outputs import RequestOutput as RequestOutput
    from .api.sampling_params import SamplingParams as SamplingParams
    from .text.prompts import PromptType as PromptType
    from .text.prompts import TextPrompt as TextPrompt
    from .text.prompts import TokensPrompt as TokensPrompt

__version__ = "0.1.0"

__all__, __getattr__, __dir__ = lazy_exports(
    __name__,
    {
        ".api.async_llm": "AsyncLLMEngine",
        ".api.engine_args": "AsyncEngineArgs EngineArgs",
        ".api.llm": "LLM",
        ".api.llm_engine": "LLMEngine",
        ".api.outputs": "CompletionOutput RequestOutput",
        ".api.sampling_params": "SamplingParams",
        ".text.prompts": "PromptType TextPrompt TokensPrompt",
    },
)
