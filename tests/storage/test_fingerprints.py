import itertools

import pytest
import torch

from trainer.core import fingerprints
from trainer.core.fingerprints import TensorPart, bit_sums, fingerprint, fingerprint_of_sums

DTYPES = [torch.int8, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_pattern_of_signs_has_its_own_fingerprint(dtype):
    patterns = torch.tensor(list(itertools.product([1, -1], repeat=8))).to(dtype)
    assert len({fingerprint([each]) for each in patterns}) == len(patterns)


def test_it_sees_values_that_change_places_between_tensors_or_blocks():
    first, second = torch.randn(2, fingerprints._BLOCK)
    assert fingerprint([first, second]) != fingerprint([second, first])
    assert fingerprint([torch.cat([first, second])]) != fingerprint([torch.cat([second, first])])


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_depends_on_neither_layout_nor_sharding(dtype):
    whole = (torch.randn(7, 100_000) * 20).to(dtype)
    expected = fingerprint([whole])
    assert fingerprint([whole.T.contiguous().T]) == expected
    shards = [TensorPart(0, whole[row : row + 3], row * 100_000) for row in (0, 3, 6, 9)]
    assert fingerprint_of_sums(sums for shard in shards for sums in bit_sums([shard])) == expected


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_gives_the_fingerprint_that_numpy_does(dtype):
    class NotForNumpy(torch.Tensor):
        """It takes the path of a tensor on an accelerator."""

    values = (torch.randn(300_000) * 20).to(dtype)
    assert fingerprint([values, values.as_subclass(NotForNumpy)]) == fingerprint([values, values])


def test_it_reads_odd_views_as_their_values():
    for view in (torch.rand(1, 3).double()[:, 0], torch.rand(4, dtype=torch.complex64).conj().imag):
        assert fingerprint([view]) == fingerprint([torch.tensor(view.tolist(), dtype=view.dtype)])
