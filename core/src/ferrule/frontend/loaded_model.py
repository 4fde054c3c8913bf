"""What both engines tell of the model that they have loaded."""

from ferrule.worker.protocol import WorkerInfo

from .inputs import InputProcessor
from .model_config import ModelConfig


class LoadedModel:
    _info: WorkerInfo
    _inputs: InputProcessor

    @property
    def model_config(self) -> ModelConfig:
        return self._inputs.model_config

    @property
    def device(self) -> str:
        """The name of the backend in use."""
        return self._info.device

    @property
    def dtype(self) -> str:
        return self._info.dtype

    @property
    def max_model_len(self) -> int:
        return self._info.max_model_len

    @property
    def max_num_seqs(self) -> int:
        return self._info.max_num_seqs
