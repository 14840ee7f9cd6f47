"""Parameters that are copied, share memory or have no shape yet."""

import copy
import pickle

import numpy as np
import pytest

import xbackend as xb
from xbackend.errors import StateError


def linear(backend, inputs=2):
    if backend == "chainer":
        import chainer

        return chainer.links.Linear(inputs, 2)
    from torch import nn

    return nn.Linear(inputs, 2) if inputs else nn.LazyLinear(2)


@pytest.mark.chainer
@pytest.mark.parametrize("how", ["deepcopy", "pickle", "copy", "share", "init"])
def test_a_copy_of_a_frozen_link_stays_frozen_until_it_is_thawed(how):
    import chainer

    xb.freeze(link := linear("chainer"), "W")
    ways = {"deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x))}
    twin = ways.get(how, lambda x: x.copy(how))(link)
    optimizer = chainer.optimizers.SGD().setup(twin)

    def moved():
        before = xb.get_state(twin)
        optimizer.update(lambda: chainer.functions.sum(twin(np.ones((1, 2), np.float32))))
        return {name for name, x in xb.get_state(twin).items() if (x != before[name]).any()}

    assert moved() == {"b"}
    twin.enable_update()
    assert moved() == {"W", "b"}


@pytest.mark.parametrize("transposed", [False, True])
def test_shared_memory_takes_only_values_that_agree(backend, transposed):
    first, second = linear(backend), linear(backend)
    if backend == "chainer":
        import chainer

        second.W.array = first.W.array.T if transposed else first.W.array[:]
        model = chainer.ChainList(first, second)
    else:
        from torch import nn

        second.weight.data = first.weight.data.T if transposed else first.weight.data
        model = nn.Sequential(first, second)
    values = np.arange(4.0).reshape(2, 2)
    right = values.T if transposed else values
    with pytest.raises(StateError, match="values differ"):
        xb.set_state(model, {"0.W": values, "1.W": right.T}, strict=False)
    assert len(xb.set_state(model, {"0.W": values, "1.W": right}, strict=False).loaded) == 2


def test_a_lazy_layer_keeps_the_sizes_that_it_declares(backend):
    with pytest.raises(StateError, match=r"\(2, any\) in the model, \(5, 3\)"):
        xb.set_state(linear(backend, None), {"W": np.ones((5, 3)), "b": np.ones(2)})
    if backend == "chainer":
        from chainer import links

        model = links.Deconvolution1D(None, 4, 3, groups=2, nobias=True)
    else:
        from torch import nn

        model = nn.LazyConvTranspose1d(4, 3, groups=2, bias=False)
    with pytest.raises(StateError, match=r"\(any, 2, 3\) in the model"):
        xb.set_state(model, {"W": np.ones((6, 2, 7))})
    assert len(xb.set_state(model, {"W": np.ones((6, 2, 3))}).loaded) == 1


@pytest.mark.chainer
def test_a_lazy_parameters_initializer_has_no_say():
    import chainer

    link = chainer.links.Linear(None, 2, initialW=chainer.initializers.Identity())
    xb.set_state(link, {"W": np.ones((2, 3)), "b": np.ones(2)})
    np.testing.assert_array_equal(link.W.array, np.ones((2, 3), np.float32), strict=True)


@pytest.mark.pytorch
def test_a_buffer_from_inference_mode_is_written():
    import torch

    norm = torch.nn.BatchNorm1d(2)
    with torch.inference_mode():
        norm.running_mean = norm.running_mean + 1
    xb.set_state(norm, {"running_mean": [3, 4]}, strict=False)
    assert norm.running_mean.tolist() == [3, 4]
