import contextlib
import multiprocessing
import os

import numpy as np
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


class Forgetful(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None


class Failing(Forgetful):
    @staticmethod
    def backward(ctx, gradient):
        raise ArithmeticError


def outcome(folder):
    [verdict] = seamcheck.check(folder).verdicts
    return verdict.status, verdict.reason or set(verdict.details["ratios"])


def test_a_call_whose_gradients_were_lost_does_not_pass(tmp_path):
    sdpa = scaled_dot_product_attention
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 2, 9, 8, requires_grad=True) for _ in "qkv")

    def after(
        function, step=lambda attend: (attend(q, k, v).square().sum() + q.sum()).backward(), **more
    ):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        attend = seamcheck.capture(function, "attention", folder, conventions=HEADS_FIRST, **more)
        with contextlib.suppress(ArithmeticError):
            step(attend)
        return outcome(folder)

    status, reason = after(lambda q, k, v: sdpa(q, k, v).detach())
    assert status == "refused" and "gradients=False" in reason
    assert after(lambda q, k, v: sdpa(q, k, v).detach(), gradients=False) == ("pass", {"o"})
    assert after(lambda q, k, v: sdpa(q, k.detach(), v))[0] == "fail"
    assert after(lambda q, k, v: sdpa(q, Forgetful.apply(k), v))[0] == "fail"
    assert after(lambda q, k, v: Forgetful.apply(sdpa(q, k, v)))[0] == "fail"
    assert "did not finish" in after(lambda q, k, v: Failing.apply(sdpa(q, k, v)))[1]
    closure = after(lambda q: sdpa(q, k, v), lambda f: f(q), values=lambda q: {"k": k, "v": v})
    assert "k is no argument" in closure[1]

    def unrepeatable(attend):
        noisy = checkpoint(lambda x: attend(x + next(noise), x, x), q, use_reentrant=True)
        noisy.sum().backward()

    noise = iter(range(2))
    assert "no recompute had its inputs" in after(sdpa, unrepeatable)[1]
    only_dq = after(sdpa, lambda f: torch.autograd.grad(f(q, k, v).square().sum(), q))
    assert only_dq == ("pass", {"o", "dq"})


def test_a_later_run_leaves_the_dumps_of_an_earlier_one_alone(tmp_path):
    def run(fill, ranks):
        layout = seamcheck.layout.pad([4], format="bshd", cp=2)
        x, y = np.array([[1, 2, 3, 4]]), np.array([[2, 3, 4, fill]])
        for rank in ranks:
            shard = layout.shard(y, rank)
            roll = seamcheck.capture(lambda x, y=shard: y, "roll", tmp_path, rank=rank, cp=2)
            roll(layout.shard(x, rank))

    run(0, [1])  # It died before rank 0 had written.
    [first] = tmp_path.iterdir()
    os.utime(first, (0, 0))
    before = first.read_bytes()
    run(7, [0, 1])
    run(0, [0, 1])
    assert first.read_bytes() == before
    statuses = sorted(verdict.status for verdict in seamcheck.check(tmp_path).verdicts)
    assert statuses == ["fail", "pass", "refused"]


def test_capture_takes_under_twice_the_size_of_the_tensors(python):
    script = """if True:
        import re, torch, seamcheck

        def peak():
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

        def step(attend, q, k, v):
            torch.autograd.grad(attend(q, k, v), (q, k, v), do[:, :, : q.shape[2]])

        def kernel(q, k, v):
            return q + k + v

        def captured():
            conventions = seamcheck.Conventions(heads_first=True)
            return seamcheck.capture(kernel, "attention", conventions=conventions)

        do = torch.ones(1, 8, 8192, 128, dtype=torch.bfloat16)
        inputs = [do.clone().requires_grad_() for _ in range(3)]
        step(captured(), *(x[:, :, :2] for x in inputs))
        step(kernel, *inputs)
        plain = peak()
        step(captured(), *inputs)
        print((peak() - plain) / (8 * do.nbytes))
    """
    code, text = python("-c", script)
    assert code == 0 and 0.5 < float(text) < 2, text


def job(rank, folder, store):
    store = dist.FileStore(str(folder / store), 4)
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


def test_peers_in_other_groups_and_other_runs_are_kept_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("fork")

    def run(store):
        ranks = [context.Process(target=job, args=(rank, tmp_path, store)) for rank in range(4)]
        for process in ranks:
            process.daemon = True
            process.start()
        for process in ranks:
            process.join(120)
        return sorted(verdict.status for verdict in seamcheck.check(tmp_path / "dumps").verdicts)

    assert run("first") == ["fail", "pass"]
    (tmp_path / "dumps/lambda-call0-rank1.h5").unlink()  # As if that rank had died.
    assert run("second") == ["fail", "pass", "pass", "refused"]
    assert len(list((tmp_path / "dumps").iterdir())) == 7
