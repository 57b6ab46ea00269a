import numpy as np
import torch

from fedsketch.federation.digests import _digest


def test_a_tensor_of_two_gibibytes_is_digested_to_its_end():
    x = torch.from_numpy(np.zeros(2**29 + 1, np.float32))  # pages that are never written take no memory
    before = _digest((x,))
    x[-1] = 1
    assert _digest((x,)) != before
