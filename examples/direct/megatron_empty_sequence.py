"""Under context parallelism, Megatron's `roll_tensor` raises on a pack with an empty sequence."""

import sys
import tempfile

import megatron.core
import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.multi_token_prediction import roll_tensor


def roll(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.cuda.current_device = lambda: "cpu"  # Megatron makes its buffers there.
    pack = PackedSeqParams("thd", cu_seqlens_q=torch.tensor([0, 0, 4]))
    shard = torch.tensor([[1, 4], [2, 3]])[rank, None]
    got = roll_tensor(shard, -1, -1, dist.group.WORLD, pack)[0][0].tolist()
    assert got == [[2, 0], [3, 4]][rank], got


print(f"megatron-core {megatron.core.__version__}:", end=" ", flush=True)
with tempfile.TemporaryDirectory() as folder:
    try:
        torch.multiprocessing.start_processes(roll, (folder,), 2, start_method="fork")
    except torch.multiprocessing.ProcessRaisedException as error:
        print(str(error).strip().splitlines()[-1])
        sys.exit(1)
print("it rolls the pack")
