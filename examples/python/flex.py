"""An adapter as an ordinary function: PyTorch's FlexAttention over a pack."""

from seamcheck import adapters

flex = adapters.load("torch:flex")
