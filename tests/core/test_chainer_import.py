"""A plain `import chainer` works after `import xbackend`."""

import numpy as np
import pytest
from processes import run_python

pytestmark = pytest.mark.chainer


def test_it_imports_without_pkg_resources_and_leaves_numpy_alone():
    run_python("""
        import sys, numpy
        sys.modules["pkg_resources"] = None
        before = {name for name in ("sctypes", "float") if name in vars(numpy)}
        import xbackend
        assert "chainer" not in sys.modules
        import chainer, chainer.testing
        assert before == {name for name in ("sctypes", "float") if name in vars(numpy)}
        assert chainer.backend.get_array_module(numpy.zeros(1)) is numpy
    """)


def test_it_imports_after_an_attempt_that_failed():
    run_python("""
        import sys, numpy
        sys.modules["pkg_resources"] = None
        try:
            import chainer
        except Exception:
            pass
        else:
            raise SystemExit("Chainer imported unaided")
        import xbackend, chainer
        assert chainer.functions.relu(numpy.array([-1.0, 2.0])).array.tolist() == [0, 2]
    """)


def test_it_imports_in_a_spawned_worker():
    run_python("""
        import multiprocessing, numpy, xbackend, chainer
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            result = pool.apply_async(chainer.functions.relu, [numpy.array([-1.0, 2.0])]).get(60)
        assert result.array.tolist() == [0, 2]
    """)


def test_functions_that_used_removed_numpy_names():
    import chainer

    strided = chainer.Variable(np.arange(4.0))
    chainer.functions.sum(chainer.functions.as_strided(strided, (3, 2), (1, 1))).backward()
    assert strided.grad.tolist() == [1, 2, 2, 1]
    image = np.array([[[[0, 2]]]], "f")
    assert chainer.functions.resize_images(image, (1, 3)).array.ravel().tolist() == [0, 1, 2]


def test_a_long_summary_of_float32_does_not_drift():
    import chainer

    summary = chainer.Summary()
    for _ in range(20_000):
        summary.add(np.float32(0.1))
    assert summary.compute_mean() == pytest.approx(np.float32(0.1), rel=1e-9)
