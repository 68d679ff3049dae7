import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import seamcheck

HEADS_FIRST = seamcheck.Conventions(heads_first=True)


def train(attend, recompute):
    """Two steps of three layers that use their input in several ways. Returns what each saw."""
    torch.manual_seed(0)
    seen = []

    def layer(x):
        return x + attend(x, x, 2 * x, is_causal=True).mul(3)

    for _ in range(2):
        x = first = torch.randn(2, 2, 9, 8, dtype=torch.bfloat16, requires_grad=True)
        for _ in range(3):
            seen.append(x.detach())
            x = layer(x) if recompute is None else checkpoint(layer, x, use_reentrant=recompute)
        x.square().sum().backward()
    return seen, first.grad


@pytest.mark.parametrize("recompute", [None, False, True], ids=["plain", "recompute", "reentrant"])
def test_the_chosen_call_is_dumped_once_with_its_own_gradients(tmp_path, recompute):
    attend = seamcheck.capture(
        scaled_dot_product_attention, "attention", tmp_path, call=4, conventions=HEADS_FIRST
    )
    seen, gradient = train(attend, recompute)
    torch.testing.assert_close(gradient, train(scaled_dot_product_attention, recompute)[1])
    [path] = tmp_path.iterdir()
    dump = seamcheck.load(path)
    assert dump.attributes["dtype"] == "bf16" and dump.attributes["call"] == 4
    assert (dump.arrays["rank0/inputs/q"] == seen[4].transpose(1, 2).float().numpy()).all()
    result = seamcheck.check(tmp_path)
    assert result.ok, result
    assert result.verdicts[0].details["ratios"].keys() == {"o", "dq", "dk", "dv"}


def test_an_argument_that_is_not_modelled_is_not_dropped(tmp_path):
    q = torch.randn(1, 2, 5, 8)
    attend = seamcheck.capture(
        scaled_dot_product_attention, "attention", tmp_path, conventions=HEADS_FIRST
    )
    attend(q, q, q, dropout_p=0.5)
    assert "dropout_p" in seamcheck.check(tmp_path).verdicts[0].reason


def test_a_dump_that_cannot_be_written_spares_the_job(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="no dump"):
        assert seamcheck.capture(torch.neg, "roll", tmp_path / "file")(torch.ones(1, 1)) == -1


def job(rank, folder):
    store = dist.FileStore(str(folder / "store"), 4)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=4)
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    layout = seamcheck.layout.pad([8], format="bshd", cp=2)
    x = torch.arange(1, 9)[None] + 100 * (rank % 2)
    y = torch.nn.functional.pad(x[:, 1:], (0, 1), value=rank % 2)  # The second group is wrong.
    roll = seamcheck.capture(
        lambda x, cp_group: layout.shard(y, cp_group.rank()), "roll", folder / "dumps"
    )
    roll(layout.shard(x, group.rank()), group)
    dist.barrier()


def test_peers_in_other_groups_are_kept_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=job, args=(rank, tmp_path), daemon=True) for rank in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert len(list((tmp_path / "dumps").iterdir())) == 4
    verdicts = seamcheck.check(tmp_path / "dumps").verdicts
    assert [verdict.status for verdict in verdicts] == ["pass", "fail"]
