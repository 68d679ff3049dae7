"""The PyTorch fallbacks for the gated delta rule and its convolution in transformers."""

from seamcheck import adapters

batched = adapters.load("transformers:gdn")
packed = adapters.load("transformers:gdn-packed")
convolution = adapters.load("transformers:conv")
