from .api.async_llm import AsyncLLMEngine as AsyncLLMEngine
from .api.engine_args import AsyncEngineArgs as AsyncEngineArgs
from .api.engine_args import EngineArgs as EngineArgs
from .api.llm import LLM as LLM
from .api.llm_engine import LLMEngine as LLMEngine
from .api.outputs import CompletionOutput as CompletionOutput
from .api.outputs import RequestOutput as RequestOutput
from .api.pooling_outputs import ClassificationOutput as ClassificationOutput
from .api.pooling_outputs import ClassificationRequestOutput as ClassificationRequestOutput
from .api.pooling_outputs import EmbeddingOutput as EmbeddingOutput
from .api.pooling_outputs import EmbeddingRequestOutput as EmbeddingRequestOutput
from .api.pooling_outputs import PoolingOutput as PoolingOutput
from .api.pooling_outputs import PoolingRequestOutput as PoolingRequestOutput
from .api.pooling_outputs import ScoringOutput as ScoringOutput
from .api.pooling_outputs import ScoringRequestOutput as ScoringRequestOutput
from .api.pooling_params import PoolingParams as PoolingParams
from .api.sampling_params import SamplingParams as SamplingParams
from .scheduling.control import EngineNotReadyError as EngineNotReadyError
from .text.prompts import PromptType as PromptType
from .text.prompts import TextPrompt as TextPrompt
from .text.prompts import TokensPrompt as TokensPrompt

__version__: str
