"""torchdata's loader and lhotse's samplers, unmodified, resumed in mid-epoch through `state=`."""

import itertools

import pytest
from builders.layers import linear

import xbackend as xb

pytestmark = [pytest.mark.pytorch, pytest.mark.filterwarnings("ignore::UserWarning")]


def stateful_loader(world, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    examples = list(range(world.rank, 24, world.size))
    return StatefulDataLoader(examples, 2, shuffle=True, num_workers=workers, collate_fn=list)


def lhotse_sampler(world, kind):
    import lhotse.dataset
    from lhotse.testing.dummies import DummyManifest

    cuts = DummyManifest(lhotse.CutSet, begin_id=0, end_id=24)
    for index, cut in enumerate(cuts):
        cut.duration = 0.5 + index / 48
    options = {"num_buckets": 2} if "Bucketing" in kind else {}
    return getattr(lhotse.dataset, kind)(
        cuts, max_duration=2, shuffle=True, world_size=world.size, rank=world.rank, **options
    )


def contents(batches):
    return [[getattr(example, "id", example) for example in batch] for batch in batches]


def stop_and_resume(world, path, make, option):
    xb.seed(world.rank)
    model, loader = linear(world.backend), make(world, option)
    batches = iter(loader)
    first = contents(next(batches) for _ in range(2))
    xb.save(path, model, state={"loader": loader})
    rest = contents(next(batches, ()) for _ in range(24))
    xb.seed(99)
    fresh = make(world, option)
    xb.load(path, model, state={"loader": fresh})
    return first, list(filter(None, rest)), contents(fresh)


@pytest.mark.parametrize(
    ("make", "option"),
    [
        (stateful_loader, 0),
        (stateful_loader, 2),
        (lhotse_sampler, "DynamicCutSampler"),
        (lhotse_sampler, "DynamicBucketingSampler"),
    ],
)
def test_every_rank_goes_on_with_its_own_batches(pair, tmp_path, make, option):
    results = pair(stop_and_resume, tmp_path / "file", make, option)
    for _, rest, resumed in results:
        assert len(rest) > 1
        assert resumed == rest
    seen = itertools.chain.from_iterable(first + resumed for first, _, resumed in results)
    assert len({str(example).partition("_dup")[0] for batch in seen for example in batch}) == 24


class Identities:
    def __getitem__(self, cuts):
        return [cut.id for cut in cuts]


def train_on_lhotse(world, path, steps):
    import torch

    def loss_fn(model, ids):
        seen.extend(each for each in ids if "_dup" not in each)
        return xb.Loss(model(torch.ones(1, 3)).mean(), weight=len(ids))

    seen, model = [], linear("pytorch")
    updater = xb.Updater(model, xb.make_optimizer(model, "sgd", lr=0.1), loss_fn)
    sampler = lhotse_sampler(world, "DynamicBucketingSampler")
    loader = torch.utils.data.DataLoader(Identities(), None, sampler=sampler, num_workers=2)
    if path.exists():
        xb.load(path, updater, state={"sampler": sampler})
    list(itertools.islice(updater.run(loader, collated=True), steps))
    xb.save(path, updater, state={"sampler": sampler})
    return seen


def test_lhotse_behind_workers_trains_each_cut_once_and_goes_on_elsewhere(open_job, tmp_path):
    one, two = (open_job("pytorch", size) for size in (1, 2))
    parts = [own for steps in (2, 1, 99) for own in two(train_on_lhotse, tmp_path / "a", steps)]
    assert all(parts) and sum(map(len, parts)) == len(set().union(*parts)) == 24
    assert len(set(*one(train_on_lhotse, tmp_path / "a", 99))) == 24
