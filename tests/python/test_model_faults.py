"""Wiring faults, each in one module of four layers, are caught in bf16 and named."""

import pytest
import torch
from wired_model import WIDTH, wired

import seamcheck

FAULTS = [
    ("layers.2.attention", "no_boundaries", "packed", "boundaries_ignored"),
    ("layers.0.conv", "no_boundaries", "packed", "boundaries_ignored"),
    ("layers.3.recurrence", "no_boundaries", "packed", "boundaries_ignored"),
    ("layers.1.recurrence", "faint_leak", "packed", "boundaries_ignored"),
    ("layers.2.recurrence", "detached_leak", "packed", "boundaries_ignored"),
    ("layers.1.experts", "capacity", "packed", "boundaries_ignored"),
    ("layers.3.place", "row_for_position", "packed", "positions_not_restarted"),
    ("layers.1.attention", "no_padding_mask", "left_padded", "padding_leaks"),
    ("layers.2.conv", "no_padding_mask", "left_padded", "padding_leaks"),
    ("layers.0.place", "row_for_position", "left_padded", "padding_counted"),
    ("layers.2.attention.rotary", "local_positions", "sharded", "positions_local"),
    ("layers.1.conv", "no_exchange", "sharded", "state_lost"),
    ("layers.3.recurrence", "no_exchange", "sharded", "state_lost"),
    ("layers.0.attention", "mask_by_row", "sharded", "sees_later_tokens"),
    ("layers.2.attention", "gradient_stays_on_rank", "sharded", None),
    ("layers.1.recurrence", "gradient_times_cp", "sharded", "gradients_scaled_by_cp"),
    ("layers.3.experts", "weight_gradient_twice", "sharded", "gradients_scaled_by_cp"),
    ("loss", "own_count", "sharded", "mean_of_means"),
    ("loss", "own_count", "accumulated", "mean_of_means"),
    ("layers.3.attention.rotary", "local_positions", "decoded", "positions_local"),
    ("layers.1.recurrence", "cache_lost", "decoded", "state_lost"),
    ("layers.2.conv", "cache_too_short", "decoded", None),
    ("layers.0.attention", "no_window_in_cache", "decoded", None),
    ("layers.2.conv", "cache_for_one_token", "chunked", "state_lost"),
]


@pytest.mark.parametrize(("module", "fault", "way", "cause"), FAULTS)
def test_a_fault_is_named(module, fault, way, cause):
    model = wired(torch.bfloat16, module, fault)
    result = seamcheck.check_model(model, width=WIDTH, ways=[way], cp=2)
    verdict = result.ways[way]
    assert (verdict.status, verdict.module, verdict.cause) == ("fail", module, cause), result
    assert result.exit_code == 1 and "Warning" not in result.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_sound_model_passes_every_way(dtype):
    result = seamcheck.check_model(wired(dtype), width=WIDTH)
    assert [verdict.status for verdict in result.verdicts] == ["pass"] * 7, result
    assert result.ways["sharded"].details["ratios"].keys() == {"output", "gradient", "weights"}


def test_a_harmless_shift_of_rotary_positions_is_no_fault():
    model = wired(torch.bfloat16, "layers.2.attention.rotary", "local_positions")
    result = seamcheck.check_model(model, width=WIDTH, ways=["packed", "left_padded"])
    assert result, result


@pytest.mark.parametrize("seed", [1, 4])
def test_sorted_tokens_are_no_fault_when_a_route_is_near_a_tie(seed):
    result = seamcheck.check_model(wired(torch.bfloat16), width=WIDTH, ways="decoded", seed=seed)
    assert result, result


@pytest.mark.parametrize("lens", [[1, 1], [2, 3]])
def test_sorted_tokens_are_no_fault_when_only_a_probe_changes_their_order(lens):
    result = seamcheck.check_model(wired(torch.float32), width=WIDTH, ways="packed", lens=lens)
    assert result, result
