"""Tests one plan for many layers, and tensors that are shared as torch's are."""

import numpy as np
import pytest

import ggml_paged
from ggml_paged import AttentionPlan, attention

BATCH = {"block_tables": [[5, 0, 3], [7, 1, -1]], "kv_lens": [40, 20], "q_lens": [1, 5], "window": 30}


def layer(seed, dtype=np.float16):
    random = np.random.default_rng(seed)
    return random.standard_normal((6, 8, 64), dtype=np.float32), *random.standard_normal((2, 8, 16, 2, 64)).astype(
        dtype
    )


def test_one_plan_serves_layers_of_any_type_and_refuses_other_shapes():
    with AttentionPlan(*layer(0), **BATCH) as plan:
        for seed, dtype in enumerate([np.float16, np.float32, np.float16]):
            q, k, v = layer(seed, dtype)
            assert np.array_equal(plan.run(q, k, v, softcap=seed), attention(q, k, v, **BATCH, softcap=seed))
        with pytest.raises(ValueError, match=r"the plan is for .* \(8, 16, 2\) .* not for .* \(4, 16, 2\)"):
            plan.run(q, k[:4], v[:4])
    with pytest.raises(ggml_paged.Error, match="closed"):
        plan.run(q, k, v)


class Tensor:
    """Imitates a CPU tensor of torch that numpy cannot read by itself, such as one that needs gradients."""

    new_empty = None

    def __init__(self, array):
        self._array = array
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def detach(self):
        return self

    float = cpu = detach

    def is_floating_point(self):
        return True

    def numpy(self):
        assert self._array.ndim == 3, "K or V was converted"
        return self._array


def test_cpu_tensors_are_read_in_place():
    q, k, v = layer(0)
    assert np.array_equal(attention(*map(Tensor, (q, k, v)), **BATCH), attention(q, k, v, **BATCH))
