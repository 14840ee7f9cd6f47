"""Each edit of the compatibility layer finds its place in Chainer's source."""

from pathlib import Path

import numpy as np
import pytest

from xbackend._backends.chainer_backend import compat

pytestmark = pytest.mark.chainer


@pytest.mark.parametrize("module", compat.EDITS)
def test_an_edit_applies_and_keeps_the_line_numbers(module):
    import chainer

    source = Path(chainer.__path__[0]).with_name(module.partition(".")[0])
    source = source.joinpath(*module.split(".")[1:]).with_suffix(".py").read_text()
    assert [old for old, _ in compat.EDITS[module] if old not in source] == []
    edited = compat.edited(module, source)
    assert edited.count("\n") == source.count("\n")
    compile(edited, module, "exec")


def test_a_deconvolution_can_be_the_first_layer():
    import chainer

    layer = chainer.links.Deconvolution2D(1, 1, 2)
    layer.cleargrads()
    chainer.functions.sum(layer(np.ones((1, 1, 3, 3), "f"))).backward()
    assert (layer.W.grad == 9).all()
