from .config import ModelConfig as ModelConfig
from .families.llama import Llama as Llama
from .family import Family as Family
from .loader import Loader as Loader
from .loader import Matrix as Matrix
from .plugin import hookimpl as hookimpl
from .rotary import Rotary as Rotary
