"""Placements and fused shared experts, in one process."""

import re

import pytest
import torch

from moefuse import fused_experts
from moefuse.parallel import Placement, fuse_shared_experts


def test_two_ranks_worked_by_hand():
    """Experts 0 to 3 and the shared one give the constants 1, 2, 3, 4 and 10."""
    weights = torch.tensor([[0.5, 0.25], [0.5, 0.5], [0.75, 0.25], [0.25, 0.5], [0.5, 0.125]])
    ids = torch.tensor([[0, 2], [1, 3], [2, 3], [0, 1], [3, 0]])
    by_rank = (
        ([0, 1, -1, -1, 2], [1, 1, 0, 0, 1, 0], [4, 5, 4, 5, 4], [1.0, 2, 10], [10.5, 1, 10, 1.25, 10.125]),
        ([-1, -1, 0, 1, 2], [0, 0, 1, 1, 1, 0], [5, 4, 5, 4, 5], [3.0, 4, 10], [0.75, 12, 3.25, 10, 2]),
    )
    for rank, (expert_map, mask, shared_column, constants, expected) in enumerate(by_rank):
        placement = Placement(experts=4, ranks=2, rank=rank, shared=1)
        assert (placement.expert_map.tolist(), placement.expert_mask.tolist()) == (expert_map, mask)
        assert placement.expert_map.dtype == placement.expert_mask.dtype == torch.int32
        fused = fuse_shared_experts(weights, ids, placement)
        assert [part.dtype for part in fused] == [torch.float32, torch.int32]
        assert fused[0].tolist() == [[*row, 1, 1] for row in weights.tolist()]
        assert fused[1].tolist() == [[*row, own, 5] for row, own in zip(ids.tolist(), shared_column, strict=True)]
        layer = torch.zeros(5, 1), torch.zeros(3, 2, 1), torch.zeros(3, 1, 1)
        y = fused_experts(*layer, *fused, down_bias=torch.tensor(constants)[:, None], expert_map=placement.expert_map)
        assert y.flatten().tolist() == expected


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
@pytest.mark.parametrize("shared", [0, 1, 3])
def test_each_token_gets_each_shared_expert_once(ranks, shared):
    for tokens in (0, 1, 7, 40_000):
        ids, seen = torch.zeros(tokens, 2, dtype=torch.int32), torch.zeros(tokens, shared)
        for rank in range(ranks):
            placement = Placement(experts=4, ranks=ranks, rank=rank, shared=shared)
            weights, fused = fuse_shared_experts(ids.float(), ids, placement, score=0.5)
            assert weights.shape == fused.shape == (tokens, 2 + shared + (ranks > 1))
            assert fused.is_contiguous() and weights.is_contiguous() and (weights[:, 2:] == 0.5).all()
            seen += (fused[..., None] == torch.arange(4, 4 + shared)).sum(1)
            fused.zero_()  # no later call may notice
        assert (seen == 1).all()


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 2)])
def test_a_score_for_each_token(shape):
    score = torch.rand(shape, requires_grad=True)
    placement = Placement(experts=4, ranks=2, rank=0, shared=2)
    weights, _ = fuse_shared_experts(torch.ones(3, 1), torch.zeros(3, 1, dtype=torch.int64), placement, score=score)
    assert torch.equal(weights[:, 1:3], score.view(3, -1).expand(3, 2))
    assert (torch.autograd.grad(weights[:, 1:3].sum(), score)[0] == 6 / score.numel()).all()


def test_an_id_out_of_range_does_not_become_an_expert():
    ids = torch.tensor([[4, -1, 2**32 + 1, 1 - 2**32]])
    _, fused = fuse_shared_experts(torch.ones(1, 4), ids, Placement(experts=4, ranks=1, rank=0, shared=1))
    assert fused.tolist() == [[5, -1, 5, -1, 4]]


def test_owners():
    def held(**keywords):
        return [Placement(experts=7, ranks=3, rank=rank, **keywords).local_experts for rank in range(3)]

    assert held() == [[0, 1, 2], [3, 4], [5, 6]]
    assert held(owners="round_robin") == [[0, 3, 6], [1, 4], [2, 5]]
    assert held(owners=torch.tensor([2, 0, 2, 2, 0, 2, 2])) == [[1, 4], [], [0, 2, 3, 5, 6]]
    alone = Placement(experts=7, ranks=1, rank=0, shared=1)
    assert alone.expert_map is None and alone.expert_mask is None


def test_balanced():
    counts = torch.tensor([80, 70, 60, 50, 40, 30, 20, 10])
    held = [Placement.balanced(counts, ranks=4, rank=rank).local_experts for rank in range(4)]
    assert [counts[own].sum() for own in held] == [90] * 4
    assert sorted(Placement.balanced([0] * 7, ranks=3, rank=0).owners) == [0, 0, 0, 1, 1, 2, 2]
    assert Placement.balanced([9, 1, 1, 1, 1], ranks=2, rank=1).local_experts[0] == 0  # the rank with less room


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank": 2}, "rank is 2; expected 0 to 1"),
        ({"ranks": 0}, "ranks is 0; expected at least 1"),
        ({"experts": 4.0}, "experts is 4.0; expected an int"),
        ({"shared": -1}, "shared is -1"),
        ({"owners": "linear"}, "owners is 'linear'"),
        ({"owners": [0, 1]}, "owners has 2 entries"),
        ({"owners": [0, 1, 2, 0]}, "owners[2] is 2; expected 0 to 1"),
        ({"owners": 1}, "owners is 1"),
    ],
)
def test_bad_placements(changes, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        Placement(**{"experts": 4, "ranks": 2, "rank": 0, **changes})


def test_bad_arguments():
    weights, ids, placement = torch.ones(3, 2), torch.zeros(3, 2).int(), Placement(experts=4, ranks=2, rank=0, shared=1)
    with pytest.raises(ValueError, match=r"counts\[1\] is nan"):
        Placement.balanced([1, torch.nan], ranks=2, rank=0)
    with pytest.raises(ValueError, match=r"weights has shape \[3, 1\]"):
        fuse_shared_experts(weights[:, :1], ids, placement)
    with pytest.raises(ValueError, match=r"score has shape \[3, 2\]; expected \[3, 1\]"):
        fuse_shared_experts(weights, ids, placement, score=weights)
    with pytest.raises(TypeError, match="score is a str"):
        fuse_shared_experts(weights, ids, placement, score="1")
    with pytest.raises(TypeError, match="placement is a int"):
        fuse_shared_experts(weights, ids, 1)
