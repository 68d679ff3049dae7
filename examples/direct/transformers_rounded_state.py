"""From a cache, MiniMax's linear attention rounds its decay and state to 16 bits at every token."""

import sys

import torch
import transformers

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = transformers.AutoConfig.for_model(
    "minimax",
    vocab_size=99,
    hidden_size=64,
    intermediate_size=64,
    num_attention_heads=4,
    num_key_value_heads=4,
    num_hidden_layers=2,
    layer_types=["linear_attention", "full_attention"],
    initializer_range=0.2,
)
model = transformers.AutoModelForCausalLM.from_config(config).eval()
model.load_state_dict({name: value.bfloat16() for name, value in model.state_dict().items()})
outputs = []
model.model.layers[0].self_attn.norm.register_forward_hook(
    lambda module, inputs, output: outputs.append(output[0, -64:])
)

tokens = torch.randint(99, (1, 1024))
model(tokens, use_cache=False)
model.bfloat16()(tokens, use_cache=False)
model(tokens[:, 1:], past_key_values=model(tokens[:, :1], use_cache=True).past_key_values)
exact, whole, _, resumed = outputs
errors = [float((output - exact).norm() / exact.norm()) for output in (whole, resumed)]
print(f"transformers {transformers.__version__}: after 1,024 tokens in bf16, the layer is", end=" ")
print(f"off by {errors[0]:.2%} in one pass, and by {errors[1]:.2%} from a cache")
sys.exit(errors[1] > 4 * errors[0])
