"""ESPnet's two forms against sums over all paths. tests/proofs runs them inside ESPnet itself."""

import copy
import pickle

import numpy as np
import pytest
from ctc.prefixes import log_softmax, over_all_paths
from numpy.testing import assert_allclose, assert_array_equal
from processes import run_python

import xbackend as xb

EOS, LOG_ZERO = 3, -1e10
LOGITS = np.random.default_rng(0).normal(size=(2, 5, 4))
LOG_PROBS = log_softmax(LOGITS).astype(float)
ROW_OF = over_all_paths(LOGITS[0])


class Head:
    def log_softmax(self, encoded):
        assert encoded.ndim == 3
        return encoded.log_softmax(2)


def totals(prefix, row_of=ROW_OF):
    row = row_of(prefix)
    return np.maximum([LOG_ZERO, row[1], row[2], row[0]], LOG_ZERO)


def increments(prefix, row_of=ROW_OF):
    before = row_of(prefix[:-1])[prefix[-1]] if prefix else 0
    return np.where(totals(prefix, row_of) > LOG_ZERO, totals(prefix, row_of) - before, LOG_ZERO)


def new_scorer(eos=EOS):
    return xb.dropin.espnet.CTCPrefixScorer(ctc=Head(), eos=eos)


def test_the_older_form_gives_totals_and_a_state_for_each_candidate():
    scorer = xb.dropin.espnet.CTCPrefixScore(LOG_PROBS[0], 0, EOS, np)
    state, prefix = scorer.initial_state(), []
    for label in (2, 2, 1, 1, 2):  # the last prefix does not fit in the frames
        candidates = np.arange(4)[::-1]
        scores, states = scorer([EOS, *prefix], candidates, state)
        assert_allclose(scores, totals(prefix)[candidates], rtol=1e-13)
        assert len(states) == len(list(states)) == 4
        prefix.append(label)
        candidates[...] = 0
        state = states[np.int64(3 - label)]


def test_the_older_form_takes_its_scores_as_they_are():
    scorer = xb.dropin.espnet.CTCPrefixScore(LOG_PROBS[0] + 2, 0, EOS, np)
    assert_allclose(scorer([EOS], [EOS], scorer.initial_state())[0], totals([])[EOS] + 10)
    with pytest.raises(ValueError, match=r"shape \(2, 5, 4\).*\(T, V\)"):
        xb.dropin.espnet.CTCPrefixScore(LOG_PROBS, 0, EOS, np)


@pytest.mark.pytorch
def test_the_calls_of_beam_search():
    import torch

    scorer, x, ids = new_scorer(), torch.tensor(LOGITS[0], requires_grad=True), [2, 3, 1]
    state, prefix = scorer.init_state(x), []
    for index in (0, 0, 2):
        y = torch.tensor([EOS, *prefix])
        scores, scored = scorer.score_partial(y, torch.tensor(ids), state, x)
        assert scores.dtype == x.dtype
        assert_allclose(scores, increments(prefix)[ids], rtol=1e-12)
        state = scorer.select_state(scored, torch.tensor(index))
        prefix.append(ids[index])


@pytest.mark.pytorch
@pytest.mark.parametrize("candidates", [None, [0, 2]])
def test_the_calls_of_batch_beam_search(candidates):
    import torch

    scorer, x = new_scorer(), torch.tensor(LOGITS[0])
    states, prefixes = [scorer.batch_init_state(x)], [[]]
    for survivors in ([(0, 2), (0, 1)], [(1, 1), (0, 1), (0, 2)], []):
        y = torch.tensor([[EOS, *prefix] for prefix in prefixes])
        ids = candidates and torch.tensor([candidates] * len(y))
        scores, scored = scorer.batch_score_partial(y, ids, states, x)
        wanted = np.array([increments(prefix) for prefix in prefixes])
        if candidates:
            wanted[:, 1] = LOG_ZERO  # eos is scored even so, as in ESPnet
        assert_allclose(scores, wanted, rtol=1e-12)
        states = [scorer.select_state(scored, *torch.tensor(each)) for each in survivors]
        states = [scorer.select_state(states, i) for i in torch.arange(len(states))]
        prefixes = [[*prefixes[parent], label] for parent, label in survivors]


@pytest.mark.pytorch
def test_a_batch_of_utterances_and_hypotheses_that_cannot_go_on():
    import torch

    scorer, x, short = new_scorer(), torch.tensor(LOGITS), over_all_paths(LOGITS[1, :1])
    states, y = [scorer.batch_init_state(x, xs_lengths=torch.tensor([5, 1]))] * 4, [[EOS]] * 4
    _, scored = scorer.batch_score_partial(y, None, states, x)
    states = scorer.batch_select_state(scored, torch.tensor([[4 + 2, 0], [1, 4 + EOS]]))
    scores, scored = scorer.batch_score_partial(y, None, states, x)
    assert_allclose(scores[::2], [increments([2]), increments([1], short)], rtol=1e-12, atol=1e-14)
    assert_array_equal(scores[1::2], 0)  # a blank has cost -1e10 already, and eos is the end
    states = scorer.batch_select_state(scored, torch.tensor([[1, 1], [2, 2]]))
    assert_array_equal(scorer.batch_score_partial(y, None, states, x)[0][2:], 0)


@pytest.mark.pytorch
def test_the_blank_may_be_eos():
    import torch

    scorer, x = new_scorer(eos=0), torch.tensor(LOGITS[0])
    scores, _ = scorer.batch_score_partial([[0]], None, [scorer.batch_init_state(x)], x)
    assert_allclose(scores[0], ROW_OF([]), rtol=1e-12)


@pytest.mark.pytorch
def test_a_stream_extends_a_hypothesis_by_blanks_alone_as_espnet_does():
    import torch

    scorer, x = new_scorer(), torch.tensor(LOGITS[0])
    _, scored = scorer.batch_score_partial([[EOS]], None, [scorer.batch_init_state(x[:3])], x)
    states = [scorer.select_state(scored, 0, 1)]
    for frames in (3, 4, 5):
        scorer.extend_prob(x[:frames])
        states = scorer.extend_state(states)
    scores, _ = scorer.batch_score_partial([[EOS, 1]], None, states, x)

    # Frames 2 to 4 are then all blank, for the hypothesis as a whole.
    started = over_all_paths(LOGITS[0, :3])([])[1]
    whole = over_all_paths(LOGITS[0, :2])([1])[0] + LOG_PROBS[0, 2:, 0].sum()
    assert_allclose(scores[0, EOS], whole - started, rtol=1e-12)
    assert scorer.extend_state([None]) == [None]


@pytest.mark.pytorch
def test_a_used_scorer_and_its_states_can_be_copied_and_pickled():
    import torch

    scorer, x = new_scorer(), torch.tensor(LOGITS[0])
    _, scored = scorer.batch_score_partial([[EOS]], None, [scorer.batch_init_state(x)], x)
    states = [scorer.select_state(scored, 0, 1)]
    scores, _ = scorer.batch_score_partial([[EOS, 1]], None, copy.deepcopy(states), x)
    assert_allclose(scores[0], increments([1]), rtol=1e-12)
    twin, stale = pickle.loads(pickle.dumps((scorer, states)))
    with pytest.raises(ValueError, match="Call batch_init_state first"):
        twin.batch_score_partial([[EOS, 1]], None, stale, x)
    twin.batch_init_state(x)
    with pytest.raises(ValueError, match="no state of this scorer"):
        twin.batch_score_partial([[EOS, 1]], None, stale, x)


def pretend_espnet(folder, package):
    """Modules that import one another as ESPnet's do."""
    home = folder.joinpath(*package.split("."))
    (home / "scorers").mkdir(parents=True)
    for parent in (home / "scorers", home, *home.parents[: package.count(".")]):
        (parent / "__init__.py").touch()
    (home / "ctc_prefix_score.py").write_text("class CTCPrefixScore: pass")
    (home / "scorers" / "ctc.py").write_text(
        f"from {package}.ctc_prefix_score import CTCPrefixScore\n"
        "class CTCPrefixScorer:\n"
        "    def extend_prob(self, x): return 'ESPnet'\n"
    )
    return f"import sys, xbackend as xb; sys.path.insert(0, {str(folder)!r})"


@pytest.mark.parametrize("package", ["espnet.nets", "espnet2.legacy.nets"])
def test_install_replaces_both_forms_as_espnet_is_imported(tmp_path, package):
    run_python(f"""
        {pretend_espnet(tmp_path, package)}
        xb.dropin.install(espnet=True)
        assert not {{"espnet", "espnet2"}} & set(sys.modules)
        from {package}.scorers.ctc import CTCPrefixScore, CTCPrefixScorer
        xb.dropin.install(espnet=True)
        assert CTCPrefixScore is xb.dropin.espnet.CTCPrefixScore
        assert CTCPrefixScorer is xb.dropin.espnet.CTCPrefixScorer
        assert not {{"torch", "chainer"}} & set(sys.modules)
        scorer = CTCPrefixScorer(None, 1)
        scorer.impl = "a subclass's own"
        assert scorer.extend_prob(None) == "ESPnet"
    """)


def test_without_install_espnet_keeps_its_own_and_then_install_is_too_late(tmp_path):
    done = run_python(
        f"""
        {pretend_espnet(tmp_path, "espnet.nets")}
        xb.dropin.install()
        from espnet.nets.scorers.ctc import CTCPrefixScorer
        assert CTCPrefixScorer in xb.dropin.espnet.CTCPrefixScorer.__bases__
        xb.dropin.install(espnet=True)
        """,
        check=False,
    )
    assert "espnet.nets.ctc_prefix_score is imported already" in done.stderr.splitlines()[-1]
