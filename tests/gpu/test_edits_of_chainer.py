"""Each edit of the compatibility layer finds its place in Chainer's source."""

from pathlib import Path

import numpy as np
import pytest

from xbackend._backends.chainer_backend import compat
from xbackend._core.import_hooks import edited

pytestmark = pytest.mark.chainer


@pytest.mark.parametrize("module", compat.EDITS)
def test_an_edit_applies_and_keeps_the_line_numbers(module):
    import chainer

    source = Path(chainer.__path__[0]).with_name(module.partition(".")[0])
    source = source.joinpath(*module.split(".")[1:]).with_suffix(".py").read_text()
    assert [old for old, _ in compat.EDITS[module] if old not in source] == []
    mended = edited(module, source)
    assert mended.count("\n") == source.count("\n")
    compile(mended, module, "exec")


def test_a_deconvolution_can_be_the_first_layer():
    import chainer

    layer = chainer.links.Deconvolution2D(1, 1, 2)
    layer.cleargrads()
    chainer.functions.sum(layer(np.ones((1, 1, 3, 3), "f"))).backward()
    assert (layer.W.grad == 9).all()


def test_pad_sequence_takes_the_rows_of_one_variable():
    import chainer

    rows = chainer.Variable(np.ones((2, 3), "f"))
    chainer.functions.sum(padded := chainer.functions.pad_sequence(rows, 4)).backward()
    assert padded.array.tolist() == [[1, 1, 1, 0]] * 2 and (rows.grad == 1).all()


def test_a_subclass_of_an_updater_may_set_its_device():
    import chainer

    updater = chainer.training.StandardUpdater({}, {})
    updater.device = -1
    assert updater.device == -1
