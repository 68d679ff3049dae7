"""An adapter with other sizes than its own: flash-linear-attention's GDN. It needs a GPU."""

from seamcheck import adapters

fla_gdn = adapters.load("fla:gdn", dtypes=["bf16", "fp16"], k=None, v=None, hk=None, hv=None)
