"""ring-flash-attn cannot be imported beside transformers 5."""

import importlib
import sys

import flash_attn
import transformers

print(f"flash-attn {flash_attn.__version__}, transformers {transformers.__version__}")
try:
    importlib.import_module("ring_flash_attn")
except ImportError as error:
    sys.exit(str(error).partition(" (")[0])
