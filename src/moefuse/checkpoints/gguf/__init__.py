"""Read GGUF files, as llama.cpp's converter and quantizer write them. Only opening one needs the `gguf` package."""

from .architectures import config_of
from .file import GgufFile, is_gguf
from .tensors import Matrix, Tensors

__all__ = ["GgufFile", "Matrix", "Tensors", "config_of", "is_gguf"]
