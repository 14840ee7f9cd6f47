"""lhotse's sampler and dataset, unmodified, feed an Updater on two ranks."""

import numpy as np
import pytest

import xbackend as xb

pytestmark = [pytest.mark.pytorch, pytest.mark.filterwarnings("ignore::UserWarning")]

LETTERS = "-abc"


def make_loader(rank):
    import lhotse
    import torch
    from lhotse.dataset import DynamicCutSampler, K2SpeechRecognitionDataset
    from lhotse.features.io import MemoryRawWriter
    from lhotse.testing.dummies import dummy_cut, dummy_supervision

    generator, cuts = np.random.default_rng(0), []
    for index in range(12):
        features = generator.standard_normal((100, 23), np.float32)
        cut = dummy_cut(index, supervisions=[dummy_supervision(index, text="abca"[index % 3 :])])
        cut.features.storage_type = MemoryRawWriter.name
        cut.features.storage_key = MemoryRawWriter().write("", features)
        cuts.append(cut)
    sampler = DynamicCutSampler(lhotse.CutSet(cuts), max_cuts=3, world_size=2, rank=rank)
    dataset = K2SpeechRecognitionDataset(return_cuts=True)
    return torch.utils.data.DataLoader(dataset, sampler=sampler, batch_size=None)


def make_model():
    import torch

    torch.manual_seed(0)
    return torch.nn.Linear(23, len(LETTERS))


def targets_of(batch):
    return [[LETTERS.index(letter) for letter in text] for text in batch["supervisions"]["text"]]


def loss_fn(model, batch):
    frames = batch["supervisions"]["num_frames"]
    return xb.ctc_loss(model(batch["inputs"]), targets_of(batch), frames)


def train(world):
    model = make_model()
    updater = xb.Updater(model, xb.make_optimizer(model, "sgd", lr=1e-3), loss_fn)
    return list(updater.run(make_loader(world.rank), collated=True)), xb.get_state(model)


def test_two_ranks_match_a_plain_loop_over_both_loaders(open_job):
    import torch

    model, losses = make_model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for batches in zip(make_loader(0), make_loader(1), strict=True):
        log_probs = model(torch.cat([each["inputs"] for each in batches])).log_softmax(2)
        frames = torch.cat([each["supervisions"]["num_frames"] for each in batches])
        targets = [torch.tensor(target) for each in batches for target in targets_of(each)]
        arguments = torch.cat(targets), frames, torch.tensor([len(each) for each in targets])
        loss = torch.nn.CTCLoss(reduction="none")(log_probs.transpose(0, 1), *arguments).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    for steps, weights in open_job("pytorch", 2)(train):
        assert [step.weight for step in steps] == [6, 6]
        np.testing.assert_allclose([step.loss for step in steps], losses, rtol=1e-5)
        for name, expected in xb.get_state(model).items():
            np.testing.assert_allclose(weights[name], expected, atol=1e-5, err_msg=name)
