"""Layers, schedulers and optimizers whose own code takes part in saving and loading."""

import numpy as np
import pytest
from builders.layers import assert_same_state, container, inputs, linear, total, write

import xbackend as xb
from xbackend.errors import SettingsWarning, StateError


def trained(schedule, steps=1):
    import torch

    model = linear("pytorch")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    scheduler = schedule(torch.optim.lr_scheduler, optimizer)
    updater = xb.Updater(
        model, optimizer, lambda m, x: total(m(x)), collate=np.stack, schedule=scheduler
    )
    for _ in range(steps):
        updater.update(list(inputs(2, 3)))
    return updater


def phases(count, milestone=2, warm_up=5):
    def make(kinds, optimizer):
        parts = [kinds.LinearLR(optimizer, total_iters=warm_up) for _ in range(count)]
        return kinds.SequentialLR(optimizer, parts, [milestone * n for n in range(1, count)])

    return make


@pytest.mark.pytorch
class TestPyTorch:
    def test_a_scheduler_of_other_parts_is_refused(self, path):
        xb.save(path, trained(phases(3)))
        state = xb.get_state((updater := trained(phases(2))).model)
        with pytest.raises(StateError, match=r"this one is SequentialLR\(LinearLR, LinearLR\)"):
            xb.load(path, updater)
        assert_same_state(state, updater.model)

    def test_private_and_nested_settings_of_a_scheduler_are_reported(self, path):
        xb.save(path, trained(phases(2)))
        with pytest.warns(SettingsWarning, match=r"(?s)milestones.*part 0: total_iters is 9"):
            xb.load(path, trained(phases(2, 20, 9)))
        xb.save(path, trained(lambda kinds, o: kinds.OneCycleLR(o, 0.1, 20)))
        with pytest.warns(SettingsWarning, match="schedule_phases"):
            xb.load(path, trained(lambda kinds, o: kinds.OneCycleLR(o, 0.1, 20, pct_start=0.9)))

    def test_an_optimizer_that_refuses_leaves_all_as_it_was(self, path):
        xb.save(path, trained(phases(2), steps=4))
        updater = trained(phases(2))
        state, schedule = xb.get_state(updater.model), updater.scheduler.state_dict()
        rate = updater.optimizer.param_groups[0]["lr"]

        def check(optimizer):
            if optimizer.param_groups[0]["lr"] != rate:
                raise ValueError("another rate")

        updater.optimizer.register_load_state_dict_post_hook(check)
        with pytest.raises(StateError, match=r"the optimizer refused.*Nothing has changed"):
            xb.load(path, updater)
        assert_same_state(state, updater.model)
        assert updater.scheduler.state_dict() == schedule
        assert (updater.step, updater.optimizer.param_groups[0]["lr"]) == (1, rate)

    def test_refused_extra_state_is_undone_in_every_layer(self, path):
        from torch import nn

        class Worded(nn.Linear):
            def __init__(self, word):
                super().__init__(2, 2)
                self.words = [word]

            def get_extra_state(self):
                return self.words

            def set_extra_state(self, words):
                self.words[:] = words
                if words == ["bad"]:
                    raise ValueError("wrong vocabulary")

        xb.save(path, nn.Sequential(Worded("new"), Worded("bad")))
        model = nn.Sequential(Worded("old"), Worded("old"))
        with pytest.raises(StateError, match="wrong vocabulary"):
            xb.load(path, model)
        assert [each.words for each in model] == [["old"], ["old"]]

    def test_kinds_of_one_class_are_told_apart(self, path):
        from torch import nn

        xb.save(path, nn.RNN(2, 2, nonlinearity="relu"))
        with pytest.warns(SettingsWarning, match=r"rnn_tanh\) here, a RNN \(rnn_relu"):
            xb.load(path, nn.RNN(2, 2))

    def test_compare_allows_batch_and_time_of_one_length_to_swap(self):
        from torch import nn

        class TimeFirst(nn.Sequential):
            def forward(self, x):
                return super().forward(x.transpose(0, 1)).transpose(0, 1)

        layer = nn.Linear(4, 2)
        x = inputs(3, 3, 4)
        assert xb.compare(nn.Sequential(layer), TimeFirst(layer), lambda m, x: m(x)[0, 1, 0], x).ok

    @pytest.mark.filterwarnings("ignore:.*torch.jit.script")
    def test_compare_takes_a_scripted_layer(self):
        import torch

        if not hasattr(torch.jit, "script"):
            pytest.skip("this PyTorch has no TorchScript")
        a, b = (torch.nn.Sequential(torch.jit.script(linear("pytorch"))) for _ in range(2))
        results = [xb.compare(a, each, lambda m, x: m(x).sum(), inputs(2, 3)) for each in (a, b)]
        assert [result.ok for result in results] == [True, False]


@pytest.mark.chainer
def test_a_link_hook_that_the_model_lacks_is_reported(backend, path):
    from chainer import link_hooks

    source = linear("chainer")
    source.add_hook(link_hooks.WeightStandardization())
    xb.save(path, source)
    assert xb.load(path, source).differences == []
    with pytest.warns(SettingsWarning, match="none here, WeightStandardization in the file"):
        xb.load(path, linear(backend))


@pytest.mark.chainer
@pytest.mark.parametrize("value", ["abc", [1, 2]])
def test_a_persistent_none_takes_what_was_saved(value, path):
    source, target = linear("chainer"), linear("chainer")
    source.add_persistent("words", value)
    target.add_persistent("words", None)
    xb.save(path, source)
    xb.load(path, target)
    assert target.words == value


@pytest.mark.chainer
def test_what_a_links_own_serialize_adds_is_saved_and_loaded(path):
    import chainer

    class Counting(chainer.links.Linear):
        def __init__(self, count):
            super().__init__(2, 2)
            self.count, self.mean = count, np.full(2, count, np.float32)

        def serialize(self, serializer):
            super().serialize(serializer)
            self.count = serializer("count", self.count)
            serializer["stats"]("mean", self.mean)

    model = container("chainer", part=Counting(3))
    for writer in ("xbackend", "framework"):
        write(path, model, writer)
        xb.load(path, other := container("chainer", part=Counting(0)))
        assert (other.part.count, other.part.mean.tolist()) == (3, [3, 3])
        assert_same_state(model, other)
    model.part.mean = np.ones(5, np.float32)
    model.part.count = 4
    xb.save(path, model)
    with pytest.raises(StateError, match=r"part\.stats\.mean refused.*Nothing has changed"):
        xb.load(path, other)
    assert other.part.count == 3
