import pytest
import torch
from scipy.stats import chisquare

from cbench.engine.runtime.sampler import sample

SHARES = torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2])
DRAWS = 20_000


@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "kept"),
    [
        (1, 0, 1, [0, 1, 2, 3, 4]),
        (0.5, 0, 1, [0, 1, 2, 3, 4]),
        (1, 3, 1, [1, 3, 4]),
        (1, 0, 0.7, [1, 3, 4]),
        (1, 3, 0.7, [1, 3]),
    ],  # top-p counts within the top k
)
def test_draws_follow_the_distribution(temperature, top_k, top_p, kept, vary):
    how = torch.tensor([temperature, top_k, top_p, 0], dtype=torch.float64).repeat(DRAWS, 1)
    positions = torch.arange(DRAWS) * (vary == "position")
    how[:, 3] = torch.arange(DRAWS) * (vary == "seed")
    counts = sample(SHARES.log().expand(DRAWS, -1), how, positions).bincount(minlength=5)
    expected = SHARES[kept].double() ** (1 / temperature)
    assert counts.nonzero().flatten().tolist() == kept
    assert chisquare(counts[kept], expected / expected.sum() * DRAWS).pvalue > 0.001
