"""Functions that run on several ranks, with real process groups."""

import os
import time

import torch
import torch.distributed as dist

import seamcheck


def whole(x, group, layout):
    shards = [torch.empty_like(x) for _ in range(group.size())]
    dist.all_gather(shards, x)  # The default group is the case's too.
    return layout.gather(shards)


@seamcheck.implements("roll", formats="bshd", sp=[1, 2], gradients=False)
def moody_roll(x, group, cp_group, sp_group, case):
    assert (cp_group.size(), sp_group.size()) == (case.cp, case.sp)
    assert group.rank() == cp_group.rank() * case.sp + sp_group.rank()
    if group.rank() == 1 and case.c == 2:
        raise ArithmeticError("only here")
    if group.rank() == 1 and case.c == 3:
        time.sleep(600)
    if group.rank() == 1 and case.c == 4:
        os.abort()
    y = whole(x, group, case.layout).roll(-1, dims=1)
    y[:, -1] = 0
    return case.layout.shard(y, group.rank())


def test_trouble_on_one_rank_costs_one_case():
    cases = ["cp=2 c=2", "cp=3", "cp=2 c=3", "cp=2 sp=2", "cp=2 c=4", "cp=1"]
    result = seamcheck.run(
        moody_roll, cases=[f"roll format=bshd lens=24 {case}" for case in cases], timeout=3
    )
    assert [verdict.status for verdict in result.verdicts] == ["error", "pass"] * 3, result
    raised, hung, crashed = (verdict.reason for verdict in result.failures)
    assert "rank 1 raised ArithmeticError: only here" in raised
    assert "did not answer" in hung
    assert "rank 1 crashed" in crashed


def test_groups_that_the_function_makes_do_not_hang_later_cases():
    @seamcheck.implements("roll", formats="bshd", gradients=False)
    def roll(x, group, case):
        own = dist.new_group(use_local_synchronization=case.c == 2)
        shards = [torch.empty_like(x) for _ in range(own.size())]
        dist.all_gather(shards, x, own)
        y = torch.nn.functional.pad(case.layout.gather(shards)[:, 1:], (0, 0, 0, 1))
        return case.layout.shard(y, group.rank())

    cases = ["cp=3", "cp=2", "cp=3 c=3", "cp=1", "cp=2 c=2", "cp=3 c=2"]
    cases = [f"roll format=bshd lens=12 {case}" for case in cases]
    result = seamcheck.run(roll, cases=cases, timeout=30)
    assert [verdict.status for verdict in result.verdicts] == ["pass"] * 6, result


def test_gradients_of_weights_are_summed_over_the_ranks():
    @seamcheck.implements("conv1d", cp=2, w=1)
    def pointwise(x, weight, bias):
        return (x * weight[:, 0] + bias).to(x.dtype)

    result = seamcheck.run(pointwise, cases="conv1d format=bshd lens=8,8 cp=2 w=1 with=bias grad=1")
    assert result.ok, result
    assert result.verdicts[0].details["ratios"].keys() == {"y", "dx", "dweight", "dbias"}


def test_the_ranks_of_torchrun(python, tmp_path):
    script = f"""
        import sys
        sys.path.insert(0, {os.path.dirname(__file__)!r})
        import seamcheck
        from test_ranks import moody_roll

        cases = [f"roll format=bshd lens=24 {{c}}" for c in ["cp=2 c=2", "cp=2", "cp=1", "cp=3"]]
        result = seamcheck.run(moody_roll, cases=cases, timeout=6)
        print(" ".join(verdict.status for verdict in result.verdicts), result.failures)
    """
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    code, text = python(*launch, "--nproc-per-node=2", "job.py", files={"job.py": script})
    assert code == 0 and text.count("error pass pass unsupported") == 2, text
    assert "rank 1 raised ArithmeticError" in text


def test_an_autograd_function_of_a_notebook(python):
    cell = """if True:
        import torch, seamcheck

        class Shift(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return torch.nn.functional.pad(x[:, 1:], (0, 0, 0, 1))

            @staticmethod
            def backward(ctx, dy):
                return dy

        roll = seamcheck.implements("roll")(lambda x: Shift.apply(x))
        cases = [f"roll format=bshd dtype=bf16 lens=5 grad={grad}" for grad in (0, 1)]
        print([verdict.status for verdict in seamcheck.run(roll, cases=cases).verdicts])
    """
    assert python("-c", cell) == (0, "['pass', 'fail']\n")
