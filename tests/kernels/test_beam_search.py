"""The search itself, against brute force and against the textbook algorithm."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ctc.search_references import all_sequences, spans_along, spoken, textbook_search

import xbackend as xb
from xbackend._native import extension
from xbackend.errors import ArgumentError, KernelError


def noise(*shape, seed=0, scale=2.0):
    return scale * np.random.default_rng(seed).standard_normal(shape)


def assert_is_brute_force(logits, blank, prune, tolerance):
    expected = all_sequences(logits, blank % logits.shape[1])
    (found,) = xb.CTCDecoder(beam=2000, nbest=2000, blank=blank, prune=prune)(logits[None])
    assert sorted(tuple(each.labels) for each in found) == sorted(expected)
    assert [each.score for each in found] == sorted((each.score for each in found), reverse=True)
    scores, spans, wanted_scores, wanted_spans = [], [], [], []
    for each in found:
        score, path = expected[tuple(each.labels)]
        assert each.score == each.ctc_score
        scores.append(each.score)
        wanted_scores.append(score)
        spans += map(dataclasses.astuple, each.spans)
        wanted_spans += spans_along(path, logits, blank % logits.shape[1])
    np.testing.assert_allclose(scores, wanted_scores, tolerance, tolerance)
    np.testing.assert_allclose(spans, wanted_spans, 0, tolerance)


@pytest.mark.parametrize("prune", [None, 50])  # logarithms, and plain probabilities
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-6), ("f8", 1e-13)])
@pytest.mark.parametrize(("frames", "classes", "blank"), [(6, 3, 0), (4, 4, -1), (8, 2, 1)])
def test_a_wide_beam_is_brute_force(build, frames, classes, blank, dtype, tolerance, prune):
    assert_is_brute_force(noise(frames, classes).astype(dtype), blank, prune, tolerance)


@pytest.mark.parametrize("scale", [1e2, 1e4, 1e30])
def test_no_sequence_is_too_unlikely_without_pruning(build, scale):
    assert_is_brute_force(noise(5, 3, scale=scale), 0, None, 1e-12)


@pytest.mark.parametrize("prune", [None, 50])
def test_masked_classes_are_impossible(build, prune):
    logits = noise(6, 3)
    logits[[0, 2, 3, 3], [1, 0, 0, 2]] = -np.inf
    assert_is_brute_force(logits, 0, prune, 1e-13)


@pytest.mark.parametrize("prune", [None, 3])
@pytest.mark.parametrize(
    ("frames", "classes", "beam"), [(30, 3, 1), (60, 3, 4), (25, 4, 150), (12, 9, 20), (8, 150, 6)]
)
def test_a_narrow_beam_keeps_what_the_textbook_keeps(build, frames, classes, beam, prune):
    logits = noise(frames, classes, seed=beam)
    logits[::3, 0] += 5
    expected = textbook_search(logits, beam, prune)
    (found,) = xb.CTCDecoder(beam=beam, nbest=beam, prune=prune)(logits[None])
    assert len(found) == len(expected)
    assert {tuple(each.labels): each.score for each in found} == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("prune", [None, 10])
@pytest.mark.parametrize("classes", [1, 2, 70])
def test_ties_neither_overfill_the_beam_nor_repeat_a_sequence(build, classes, prune):
    (found,) = xb.CTCDecoder(beam=5, nbest=5, prune=prune)(np.zeros((1, 12, classes), "f4"))
    assert len({tuple(each.labels) for each in found}) == len(found) == (5 if classes > 1 else 1)


def test_a_blank_that_rounds_to_the_best_class_is_no_label(build):
    (found,) = xb.CTCDecoder(nbest=9)(np.float32([[[-1e-9, 0]]]))
    assert sorted(each.labels for each in found) == [[], [1]]


@pytest.mark.parametrize("prune", [None, 10])
def test_a_long_utterance_keeps_its_scores_and_spans(build, prune):
    """Its probability underflows a double, and its spans outlast many nurseries."""
    labels = np.random.default_rng(0).integers(1, 40, 1500).tolist()
    logits = spoken(labels, 40, 9.0) + noise(1, 3000, 40, scale=0.5)
    logits[0, :, 39] = logits[0].max(axis=1) - 0.1 * (np.arange(3000) % 2 + 1)
    ((best,),) = xb.CTCDecoder(beam=4, prune=prune)(logits)
    (alignment,) = xb.ctc_align(logits, [best.labels])
    assert -3000 < best.score < -750
    path = np.zeros(3000, int)
    for span in best.spans:
        path[span.start : span.end] = span.label
    spans = list(map(dataclasses.astuple, best.spans))
    np.testing.assert_allclose(spans, spans_along(path, logits[0]), 0, 1e-12)
    own = np.take_along_axis(logits[0], path[:, None], 1)[:, 0] - np.logaddexp.reduce(logits[0], 1)
    assert own.sum() <= alignment.score + 1e-9
    assert own.sum() <= best.score <= -xb.ctc_loss(logits, [best.labels]) + 1e-9


def test_spans_are_those_of_forced_alignment(build):
    logits = spoken([1, 2, 2, 3, 1], 4, 6.0).repeat(3, axis=1) + noise(1, 30, 4, scale=1)
    ((best,),) = xb.CTCDecoder()(logits)
    spans = best.spans, xb.ctc_align(logits, [best.labels])[0].spans
    np.testing.assert_allclose(*(list(map(dataclasses.astuple, each)) for each in spans))


@pytest.mark.parametrize("threads", ["1", "3"])
def test_a_batch_is_its_utterances(build, threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    logits, lengths = noise(6, 80, 7).astype("f4"), [80, 0, 1, 33, 80, 5]
    decoder = xb.CTCDecoder(nbest=3)
    expected = [decoder(logits[b : b + 1, :length])[0] for b, length in enumerate(lengths)]
    logits[3, 33:] = np.nan
    assert decoder(logits, lengths) == expected
    assert decoder(np.asfortranarray(logits), lengths) == expected
    assert decoder(logits.swapaxes(0, 1).copy(), lengths, layout="TBV") == expected
    assert [(each.labels, each.score, each.spans) for each in expected[1]] == [([], 0, [])]
    assert decoder(logits[:0]) == []


@pytest.mark.parametrize("prune", [None, 10])
@pytest.mark.parametrize("classes", [3, 100])
@pytest.mark.parametrize(("place", "value"), [(1, np.nan), (2, np.inf), (slice(None), -np.inf)])
def test_a_frame_with_no_softmax_is_refused(build, place, value, classes, prune):
    logits = noise(2, 6, classes).astype("f4")
    logits[1, 4, place] = value
    with pytest.raises(ArgumentError, match="Frame 4 of utterance 1 has no best class"):
        xb.CTCDecoder(prune=prune)(logits)


def test_a_call_leaves_no_trace_on_the_next():
    options = {"beam": 20, "nbest": 5, "blank": -1}
    used = xb.CTCDecoder(**options)
    for shape, dtype in [((1, 900, 4), "f4"), ((1, 2, 4), "f8"), ((2, 9, 80), "f4")] * 2:
        logits = noise(*shape).astype(dtype)
        assert used(logits) == xb.CTCDecoder(**options)(logits)
        logits[0, -1] = np.nan
        with pytest.raises(ArgumentError, match="no best class"):
            used(logits)


TOKENS = ["<blank>", " ", "a", "b", "c"]


@pytest.mark.parametrize("prune", [None, 10])
@pytest.mark.parametrize("seed", range(3))
def test_any_chunking_gives_the_whole(build, seed, prune):
    decoder = xb.CTCDecoder(TOKENS, beam=4, nbest=2, prune=prune, hotwords=["ab c"])
    logits = noise(1500, 5, seed=seed).astype("f4")
    ends = [0, *np.sort(np.random.default_rng(seed).integers(0, 1500, 40)), 1500]
    stream = decoder.stream()
    so_far = [stream.feed(chunk) for chunk in np.split(logits, ends)]
    assert stream.finish() == stream.finish() == decoder(logits[None])[0]
    del stream  # what it gave is read only now
    for index in 0, 7, 20:
        assert so_far[index] == decoder(logits[None, : ends[index]])[0][0]
    assert pickle.loads(pickle.dumps(so_far[9])) == so_far[9]


def test_old_near_ties_leave_room_for_the_present():
    """Six early near ties make 64 variants, and the last word needs a second-best start."""
    early, clear = [2, 1] * 6, [4, 2, 3, 1] * 6
    logits = spoken([*early, *clear, 2, 3, 3, 3, 3], 5)
    logits[0, 0:24:4, 3] = 29.99
    logits[0, -10, 4] = 27
    for nbest in 1, 2:
        (found,) = xb.CTCDecoder(TOKENS, beam=8, nbest=nbest, hotwords={"cbbbb": 10})(logits)
        assert found[0].labels == [*early, *clear, 4, 3, 3, 3, 3]
        assert [found[0].score - each.score for each in found] == pytest.approx([0, 0.01][:nbest])


@pytest.mark.parametrize("tokens", [None, TOKENS])
def test_a_stream_with_no_frames_is_empty(tokens):
    decoder = xb.CTCDecoder(tokens, blank=3 * (tokens is None))
    assert decoder.stream().finish() == decoder(np.empty((1, 0, 5)))[0]


def test_a_refused_chunk_leaves_the_stream_as_it_was():
    decoder, logits = xb.CTCDecoder(nbest=3), noise(20, 5)
    stream, spoilt = decoder.stream(), logits[10:].copy()
    spoilt[3] = np.nan
    stream.feed(logits[:10])
    for chunk, message in [
        (spoilt, "Frame 13 "),
        (logits[None], r"two axes, \(T, V\)"),
        (logits[:, :4], "earlier ones had 5 classes"),
        (logits.astype(int), "dtype int64"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            stream.feed(chunk)
    stream.feed(logits[10:])
    assert stream.finish() == decoder(logits[None])[0]
    with pytest.raises(ArgumentError, match="has finished"):
        stream.feed(logits)


def test_threads_share_a_decoder_and_read_a_running_stream():
    decoder = xb.CTCDecoder(TOKENS, nbest=2, hotwords=["abc"])
    batches = noise(8, 3, 100, 5)
    stream = decoder.stream()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(decoder, batches))
        texts = list(pool.map(lambda _: stream.feed(batches[0, 0]).text, range(8)))
    assert found == list(map(decoder, batches))
    repeated = [np.tile(batches[0, :1], (1, count, 1)) for count in range(1, 9)]
    assert sorted(texts) == sorted(decoder(each)[0][0].text for each in repeated)


def test_without_the_extension_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.delenv("XBACKEND_CTC_KERNEL", raising=False)
    monkeypatch.setattr(extension, "native", None)
    with pytest.raises(KernelError, match=r"CTCDecoder needs the C\+\+ kernel.*`pip install"):
        xb.CTCDecoder()


def test_the_fallback_has_no_decoder(monkeypatch):
    monkeypatch.setenv("XBACKEND_CTC_KERNEL", "numpy")
    with pytest.raises(KernelError, match=r"no NumPy form. \$XBACKEND_CTC_KERNEL"):
        xb.CTCDecoder()


def test_the_extension_checks_its_arguments():
    native, logits, counts = extension.native, np.zeros((1, 2, 3)), np.int32([2])
    hot = (b"", b"a", b" "), b"a \n", np.ones(1), b""
    scorer = native.make_scorer(None, 1, 1, None, *hot)
    decoder = native.make_decoder(4, 1, 1.0, scorer, ())
    stream = native.start_stream("portable", decoder, 0, 3)
    for call, arguments in [
        (native.make_decoder, (0, 1, 1.0, None, ())),
        (native.make_decoder, (4, 0, 1.0, None, ())),
        (native.make_decoder, (4, 1, np.nan, None, ())),
        (native.make_decoder, (4, 1, 1.0, None, ("a",))),
        (native.make_decoder, (4, 1, 1.0, decoder, ())),
        (native.make_scorer, (None, np.nan, 1, None, *hot)),
        (native.make_scorer, (None, 1, 1, -1.0, *hot)),
        (native.make_scorer, (scorer, 1, 1, None, *hot)),
        (native.make_scorer, (None, 1, 1, None, hot[0], b"\n", *hot[2:])),
        (native.make_scorer, (None, 1, 1, None, *hot[:2], np.ones(2), b"")),
        (native.beam_search, ("portable", 1, False, stream, logits, counts, 0, 1)),
        (native.beam_search, ("portable", 1, False, decoder, logits[..., :2], counts, 0, 1)),
        (native.beam_search, ("portable", 1, False, decoder, logits, counts, 3, 1)),
        (native.beam_search, ("portable", 1, False, decoder, logits, counts, 0, 0)),
        (native.feed_stream, (stream, np.zeros((2, 4)), 1)),
        (native.feed_stream, (stream, np.zeros((2, 3), "f2"), 1)),
        (native.feed_stream, (stream, np.full((2, 3), np.nan), 1)),
        (native.stream_spans, (stream, 0)),
        (native.stream_spans, (stream, -9)),
    ]:
        with pytest.raises(ValueError):
            call(*arguments)
