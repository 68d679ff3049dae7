"""The model check where a loss or its gradients are summed: over padding, calls and ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd

import seamcheck
from seamcheck import Conventions


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def sharded(model, forward, lens=(5, 8), partitions="zigzag", **conventions):
    options = {"ways": "sharded", "cp": 2, "lens": lens, "partitions": partitions}
    return seamcheck.check_model(
        model, forward, width=8, conventions=Conventions(**conventions), **options
    )


@pytest.mark.parametrize("is_masked", [False, True])
def test_padding_has_no_share_of_the_loss(is_masked):
    def forward(model, x, is_real, num_tokens):
        shares = model(x).square().sum(-1) / num_tokens
        return shares * is_real if is_masked else shares

    way = seamcheck.check_model(network(), forward, width=8, ways="padded").ways["padded"]
    assert (way.status, way.cause) == (("pass", None) if is_masked else ("fail", "padding_leaks"))


def test_micro_batches_are_not_padded_for_a_forward_that_takes_no_mask():
    def forward(model, x, num_tokens):
        return model(x + x.mean(1, keepdim=True)).square() / num_tokens

    batch = Conventions(batch_axis=True)
    result = seamcheck.check_model(network(), forward, width=8, conventions=batch)
    assert result and result.ways["accumulated"].status == "pass", result


def test_distributed_data_parallel_averages_the_gradients():
    def build(group):
        return nn.parallel.DistributedDataParallel(network(), process_group=group)

    def scaled(model, x, positions, group, num_tokens):
        return model(x).square() / num_tokens * group.size()

    result = sharded(build, scaled, loss="mean")
    assert result, result
    way = sharded(build, lambda model, x, positions, group: model(x)).ways["sharded"]
    assert way.cause == "gradients_scaled_by_cp"


def test_a_model_that_sums_its_gradients_in_each_call():
    def build(group):
        def reduce(weight):
            dist.all_reduce(weight.grad, group=group)

        model = network()
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(reduce)
        return model

    result = sharded(build, lambda model, x, group: model(x), reduces_gradients=True)
    assert result and "shards with padding" in result.report["left_out"]["model"], result


def test_a_forward_may_end_in_a_functional_collective():
    def forward(model, x, positions, group):
        y = model(all_to_all_single_autograd(x, None, None, group))
        return all_to_all_single_autograd(y, None, None, group)

    result = sharded(network(), forward)
    assert result, result


def test_a_single_token_is_no_evidence_for_a_way_that_was_refused():
    def forward(model, x, seqlens, is_real, group):
        if group.size() > 1 and len(seqlens) > 1:
            raise NotImplementedError("context parallelism takes no packs")
        return model(x).cumsum(0)

    assert sharded(network(), forward, lens=None).exit_code == 2


def test_local_offsets_are_never_rounded():
    def forward(model, x, cu_seqlens, is_real, group):
        assert cu_seqlens[-1] == len(x)
        return model(x)

    result = sharded(network(), forward, [5, 7], "contiguous", local_offsets=True)
    assert "needs lengths that cp divides" in result.ways["sharded"].reason, result
