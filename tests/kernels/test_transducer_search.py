"""The transducer's search on NumPy arrays, against the loss and a plain greedy loop."""

import collections
import math
import pickle

import numpy as np
import pytest
from ctc.search_references import unigrams, write_arpa
from transducer.searches import Toy, frames_of, scripted

import xbackend as xb
from xbackend.errors import ArgumentError, ReadOnlyError, UnsupportedTypeError

KINDS = pytest.mark.parametrize("durations", [None, [0, 1, 2], [3, 1]], ids=str)
TOKENS = ["<blank>", " ", "a", "b"]


def timed(hypothesis):
    return [(span.label, span.start) for span in hypothesis.spans]


@KINDS
@pytest.mark.parametrize("blank", [0, 2])
def test_with_room_for_every_hypothesis_the_scores_are_minus_the_loss(durations, blank, build):
    toy, frames = Toy(3, durations, blank), frames_of(4)
    options = {"beam": 5000, "nbest": 5000, "max_symbols": 2, "prune": None}
    (found,) = xb.TransducerDecoder(None, **toy.options, **options)(frames[None])
    scores = {tuple(each.labels): each.score for each in found}
    assert len(scores) == len(found) and list(scores.values()) == sorted(scores.values())[::-1]
    # A longer one has alignments with more than max_symbols on a frame.
    short = [labels for labels in scores if len(labels) <= 2]
    assert len(short) == 7
    for labels in short:
        logits = toy.logits(frames, labels)
        loss = xb.transducer_loss(logits, [labels], blank=blank, durations=durations)
        assert scores[labels] == pytest.approx(-loss, abs=1e-9)


@KINDS
@pytest.mark.parametrize("lean", [-1, 1.5])
def test_a_beam_of_one_is_the_greedy_loop_on_a_ragged_batch(durations, lean, build):
    toy, frames, lengths = Toy(5, durations, lean=lean), frames_of(4, 30), [30, 0, 1, 17]
    for row, length in zip(frames, lengths, strict=True):
        row[length:] = np.nan
    found = xb.TransducerDecoder(None, **toy.options, beam=1, max_symbols=3)(frames, lengths)
    wanted = [toy.greedy(row[:length], 3) for row, length in zip(frames, lengths, strict=True)]
    assert [timed(best) for (best,) in found] == wanted and len(wanted[0]) > 5


@KINDS
def test_a_wider_beam_finds_likelier_labels(durations):
    toy, frames = Toy(6, durations), frames_of(20, 12)

    def losses(beam):
        found = xb.TransducerDecoder(None, **toy.options, beam=beam)(frames)
        for row, (best,) in zip(frames, found, strict=True):
            logits = toy.logits(row, best.labels)
            yield float(xb.transducer_loss(logits, [best.labels], durations=durations))

    assert sum(losses(1)) > sum(losses(4)) > sum(losses(32))


@KINDS
@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("with_text", [False, True])
def test_neither_the_chunks_nor_the_batch_change_a_result(durations, beam, with_text, tmp_path):
    text = {"lm": unigrams(tmp_path, "a", "ab", "ba"), "hotwords": ["bb"]} if with_text else {}
    decoder = xb.TransducerDecoder(
        TOKENS, **Toy(4, durations).options, beam=beam, nbest=beam, **text
    )
    frames, random = frames_of(5, 40), np.random.default_rng(0)
    for row, whole in zip(frames, decoder(frames), strict=True):
        stream, cuts = decoder.stream(), np.sort(random.integers(0, 41, 6))
        partial = [stream.feed(chunk) for chunk in np.split(row, cuts)]
        found = stream.finish()
        assert list(map(timed, found)) == list(map(timed, whole))
        assert [each.score for each in found] == pytest.approx([each.score for each in whole])
        assert partial[-1].text == whole[0].text
        assert timed(partial[2]) == timed(decoder(row[None, : cuts[2]])[0][0])


@KINDS
@pytest.mark.parametrize("beam", [1, 4])
def test_the_networks_are_called_seldom_and_never_twice_for_a_prefix(durations, beam):
    toy, seen, calls = Toy(4, durations), collections.Counter(), collections.Counter()
    prefixes = [()]

    def predict(labels, state):
        calls["predict"] += 1
        parents = [0] if state is None else state["prefix"]
        new = [(*prefixes[parent], label) for parent, label in zip(parents, labels, strict=True)]
        seen.update(new)
        prefixes.extend(new)
        outputs, hidden = toy.predict(labels, state and state["hidden"][0])
        numbers = np.arange(len(prefixes) - len(new), len(prefixes))
        return outputs, {"hidden": (hidden, None), "prefix": numbers}

    def join(frames, outputs):
        calls["join"] += 1
        return toy.join(frames, outputs)

    plain, frames = xb.TransducerDecoder(TOKENS, **toy.options, beam=beam), frames_of(16, 60)
    counted = plain.replace(predict=predict, join=join)
    assert counted(frames) == plain(frames)
    assert max(seen.values()) == 1 and len(seen) > 100
    together, alone = calls.total(), []
    for row in frames:
        calls.clear()
        counted(row[None])
        alone.append(calls.total())
    assert together < 2 * max(alone)


def test_a_long_stream_keeps_few_predictions():
    stream = xb.TransducerDecoder(TOKENS, **Toy(lean=-1).options).stream()
    for seed in range(100):
        best = stream.feed(frames_of(100, seed=seed))
    tables = [column.table for column in stream._run._networks._columns.values()]
    assert len(best.labels) > 2 * max(map(len, tables))


@pytest.mark.parametrize("blank_logit", [-50, -np.inf])
@pytest.mark.parametrize("beam", [1, 3])
def test_a_joiner_that_never_gives_a_blank_stops_at_max_symbols(beam, blank_logit):
    def predict(labels, state):
        return np.zeros((len(labels), 3)), None

    decoder = xb.TransducerDecoder(None, predict, np.add, beam=beam, max_symbols=4)
    ((best,),) = decoder(np.tile([blank_logit, 0, -20.0], (1, 5, 1)))
    assert 0 < len(best.labels) <= 20 and math.isfinite(best.score)
    if beam == 1:
        assert timed(best) == [(1, frame) for frame in range(5) for _ in range(4)]


def test_words_have_their_frames_and_an_nbest_repeats_no_text():
    frames, networks = scripted(TOKENS, [{"a": 0}, {"b": 0, "a": -1}, {" ": 0}, {"b": 0}])
    (found,) = xb.TransducerDecoder(TOKENS, **networks, nbest=2)(frames)
    assert [each.text for each in found] == ["ab b", "aa b"]
    assert [(word.text, word.start, word.end) for word in found[0].words] == [
        ("ab", 0, 2),
        ("b", 3, 4),
    ]
    assert found[0].spans[1].confidence == pytest.approx(1 / (1 + math.exp(-1)))


@pytest.mark.parametrize("beam", [1, 4])
@pytest.mark.parametrize("unit", ["word", "token"])
def test_a_language_model_chooses_labels_and_deletes_none(beam, unit, tmp_path):
    tokens = ["<blank>", "▁no", "▁go", "▁so"]
    names = [each.strip("▁") if unit == "word" else each for each in tokens[1:]]
    ngrams = {"<s>": (-99, 0), "</s>": (-1, 0), "<unk>": (-12, 0)}
    ngrams |= {name: (score, 0) for name, score in zip(names, [-8, -6, -8], strict=True)}
    # The model charges far more for a word than the networks do for a blank in its place.
    frames, networks = scripted(tokens, [{"▁no": 0, "▁go": -1, "<blank>": -3}] * 5)
    plain = xb.TransducerDecoder(tokens, **networks, beam=beam)
    assert plain(frames)[0][0].text == "no no no no no"
    for weight in (0.8, 5):
        ((best,),) = plain.replace(lm=write_arpa(tmp_path, ngrams), lm_weight=weight)(frames)
        assert best.text == "go go go go go"
        assert best.score == pytest.approx(best.ctc_score + best.lm_score)


def test_hot_words_and_a_closed_vocabulary(tmp_path):
    frames, networks = scripted(TOKENS, [{"a": 0, "b": -1}] * 2)
    plain = xb.TransducerDecoder(TOKENS, **networks)
    ((hot,),) = plain.replace(hotwords={"bb": 2.5})(frames)
    assert hot.text == "bb" and hot.score == pytest.approx(hot.ctc_score + 2.5)
    assert plain.replace(hotwords={"bb": 1.5, "abb": 9})(frames) == plain(frames)
    closed = plain.replace(lm=unigrams(tmp_path, "ba", "bab"), unknown_penalty=math.inf)
    assert closed(frames)[0][0].text == "ba"
    with pytest.raises(ArgumentError, match=r"closed vocabulary\. Pass beam=2"):
        closed.replace(beam=1)


def test_a_decoder_is_pickled_and_never_changed():
    decoder, frames = xb.TransducerDecoder(TOKENS, **Toy(4, [0, 1]).options), frames_of(2, 9)
    assert pickle.loads(pickle.dumps(decoder))(frames) == decoder(frames)
    with pytest.raises(ReadOnlyError, match="replace"):
        decoder.max_symbols = 1


def test_no_frames_and_no_utterances():
    decoder = xb.TransducerDecoder(TOKENS, **Toy().options)
    assert decoder(frames_of(0, 5)) == []
    for (best,) in [*decoder(frames_of(2, 0)), decoder.stream().finish()]:
        assert (best.text, best.score) == ("", 0)


def test_a_negative_blank_counts_from_the_end_of_the_tokens():
    toy, frames = Toy(4, [0, 1], blank=3), frames_of(2, 9)
    decoder = xb.TransducerDecoder([*"abc", "<blank>"], **toy.options)
    assert decoder.replace(blank=-1)(frames) == decoder(frames)


def spoiled(function, change):
    return lambda *given: change(function(*given))


TOY = Toy()
MISTAKES = {
    "join gave shape .* row by row": {"join": spoiled(TOY.join, lambda x: x[None])},
    "join gave shape .* 4 tokens and 0 durations": {"join": spoiled(TOY.join, lambda x: x[:, :3])},
    "join gave logits with NaN .* frame 0 of utterance 0": {
        "join": spoiled(TOY.join, lambda x: x * np.nan)
    },
    "join's result": {"join": spoiled(TOY.join, np.ndarray.tolist)},
    "predict gave outputs with NaN": {
        "predict": spoiled(TOY.predict, lambda x: (x[0] * np.nan, x[1]))
    },
    r"predict gave a ndarray. Return \(outputs, state\)": {
        "predict": spoiled(TOY.predict, lambda x: x[0])
    },
    "predict gave state of shape .* first axis": {
        "predict": spoiled(TOY.predict, lambda x: (x[0], np.stack([x[1], x[1]])))
    },
    "only the first axis may change": {
        "predict": lambda labels, state: (
            TOY.embedding[labels],
            labels[:, None] if state is None else np.c_[state, labels],
        )
    },
    "same nesting": {
        "predict": lambda labels, state: (TOY.embedding[labels], [labels] * (2 if state else 1))
    },
    "blank is -1, but with no tokens": {"tokens": None, "blank": -1},
    "blank is 3, but join gave 4 classes": {"tokens": None, "blank": 3, "durations": [1]},
    "max_symbols": {"max_symbols": 0},
    "durations is": {"durations": [0]},
    "predict": {"predict": None},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((ArgumentError, UnsupportedTypeError), match=message):
        xb.TransducerDecoder(**{"tokens": TOKENS} | TOY.options | MISTAKES[message])(
            frames_of(2, 9)
        )


def test_frames_that_are_wrong():
    decoder, frames = xb.TransducerDecoder(TOKENS, **TOY.options), frames_of(2, 9)
    frames[1, 7] = np.nan
    with pytest.raises(ArgumentError, match=r"encoder gave a frame .* frame 7 of utterance 1"):
        decoder(frames)
    with pytest.raises(ArgumentError, match=r"three axes, \(B, T, H\)"):
        decoder(frames[0])
    with pytest.raises(ArgumentError, match="input_lengths"):
        decoder(frames, [9, 10])
    stream = decoder.stream()
    with pytest.raises(ArgumentError, match="two axes"):
        stream.feed(frames)
    with pytest.raises(ArgumentError, match="NaN"):
        stream.feed(frames[1])
    with pytest.raises(ArgumentError, match="failed in the middle of a chunk"):
        stream.finish()
    stream = decoder.stream()
    stream.finish()
    with pytest.raises(ArgumentError, match="has finished"):
        stream.feed(frames[0])
