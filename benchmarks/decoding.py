"""Times the beam search against other decoders on one thread, and prints Markdown.

The peers are in decoding_requirements.txt. One of them needs NumPy 1, so give them an environment
of their own. The recorded logits and the language models are in $XBACKEND_TEST_DATA/decoding.
"""

import argparse
import json
import os
import resource
import string
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import decoding_contenders as contenders
import numpy as np

import xbackend as xb
from xbackend._kernels.ngram.model import read_arpa

MEMORY_LIMIT = 6 << 30
DIGITS = ["ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE"]


def synthetic(classes, count=4, frames=400):
    """N(0, 1) noise with the winner raised by ln V + 6.

    A fifth of the frames hold a label, and two in five of those have two rivals within 2 nats.
    """
    random = np.random.default_rng(0)
    logits = random.standard_normal((count * frames, classes), np.float32)
    for frame in logits:
        winner, *rivals = 1 + random.choice(classes - 1, 3, replace=False)
        winner *= random.random() < 0.2
        frame[winner] += np.log(classes) + 6
        if winner and random.random() < 0.4:
            frame[rivals] = frame[winner] - random.uniform(0, 2, 2)
    return np.split(logits, count)


def digits(data):
    """wav2vec2's logits for 40 utterances, their transcripts, and the tokens."""
    file = np.load(data / "wav2vec2_digits.npz")
    utterances = [row[:length] for row, length in zip(file["logits"], file["lengths"], strict=True)]
    tokens = ["", *(token.replace("|", " ") for token in file["vocab"][1:].tolist())]
    return utterances, file["references"].tolist(), tokens


def noisy_sentence(data, count=20):
    """A LibriSpeech sentence, with its logits halved and N(0, 4) noise on top."""
    logits = np.roll(json.loads((data / "libri_logits.json").read_text()), 1, axis=1) / 2
    noise = 2 * np.random.default_rng(0).standard_normal((count, *logits.shape))
    text = (
        "i have a good deal of will you remember and what i have set my mind upon no doubt i shall "
        "some day achieve"
    )
    return list(np.float32(logits + noise)), [text] * count, ["", " ", *string.ascii_lowercase, "'"]


def made_up_words(count):
    random, alphabet = np.random.default_rng(0), np.array(list(string.ascii_uppercase))
    return ["".join(random.choice(alphabet, size)) for size in random.integers(5, 11, count)]


def race(runs, count, turns=8, seconds=0.03):
    """Each one's result, and its best time in ms an utterance. A slow one gets a single turn."""
    results, times = {}, dict.fromkeys(runs, np.inf)
    for _ in range(turns):
        for name, run in runs.items():
            deadline = time.perf_counter() + seconds
            while time.perf_counter() < deadline and not 0.1 < times[name] < np.inf:
                start = time.perf_counter()
                results[name] = run()
                times[name] = min(times[name], time.perf_counter() - start)
    return results, {name: 1000 * each / count for name, each in times.items()}


def mean_log_probability(utterances, decoded):
    logits, lengths = xb.pad(utterances)
    return -float(xb.ctc_loss(np.float64(logits), decoded, lengths))


def word_error_rate(references, texts):
    errors = 0
    for reference, text in zip(references, texts, strict=True):
        row = np.arange(len(text.split()) + 1)
        for word in reference.split():
            substituted = row[:-1] + [word != other for other in text.split()]
            row = np.r_[row[0] + 1, np.minimum(row[1:] + 1, substituted)]
            row = np.minimum.accumulate(row - np.arange(len(row))) + np.arange(len(row))
        errors += row[-1]
    return errors / sum(len(reference.split()) for reference in references)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|---|" + "--:|" * (len(cells) - 1))


def plain(data):
    """The last columns are our best hypothesis's mean exact log-probability, less a peer's."""
    makers = contenders.OURS | contenders.PEERS
    print_header("Input, beam", *makers, "ratio", "nats over the fastest", "over the likeliest")
    inputs = {"wav2vec2": digits(data)[0], "V=500": synthetic(500), "V=5000": synthetic(5000)}
    for name, utterances in inputs.items():
        for beam in 10, 100:
            runs = {each: make(utterances, beam) for each, make in makers.items()}
            decoded, times = race(runs, len(utterances))
            scores = {each: mean_log_probability(utterances, decoded[each]) for each in makers}
            fastest = min(contenders.PEERS, key=times.get)
            likeliest = max(contenders.PEERS, key=scores.get)
            print_row(
                f"{name}, {beam}",
                *(f"{each:.3g}" for each in times.values()),
                f"{times[fastest] / times['xbackend']:.1f}x",
                *(f"{scores['xbackend'] - scores[peer]:.4f}" for peer in (fastest, likeliest)),
            )


def words(data):
    """WER and time, with each decoder at its own defaults."""
    spoken, noisy = digits(data), noisy_sentence(data)
    cases = {
        "Digits, no model": (spoken, {}),
        "Digits, their bigram": (spoken, {"lm": data / "digits.arpa"}),
        "Digits, as 10 hot words": (spoken, {"hotwords": DIGITS}),
        "Digits, among 200 hot words": (spoken, {"hotwords": DIGITS + made_up_words(190)}),
        "Sentence, no model": (noisy, {}),
        "Sentence, 200,000-word trigram": (noisy, {"lm": data / "flashlight_200k_words.arpa"}),
    }
    makers = contenders.WITH_WORDS
    print_header(
        "Input", *(f"{name}: {each}" for name in makers for each in ("WER", "ms")), "ratio"
    )
    for name, ((utterances, references, tokens), options) in cases.items():
        runs = {each: make(utterances, tokens, **options) for each, make in makers.items()}
        texts, times = race(runs, len(utterances))
        cells = []
        for each in makers:
            cells += f"{word_error_rate(references, texts[each]):.1%}", f"{times[each]:.3g}"
        print_row(name, *cells, f"{times['ctc-beam-decoder'] / times['xbackend']:.1f}x")


def write_token_model(path, sentences, order):
    """Absolute discounting. The back-offs are roughly right, which is enough for a timing."""
    counts = Counter(
        tuple(marked[start : start + size])
        for marked in (["<s>", *each, "</s>"] for each in sentences)
        for size in range(1, order + 1)
        for start in range(len(marked) - size + 1)
    )
    followers = Counter(key[:-1] for key in counts)
    totals = counts | Counter({(): sum(count for key, count in counts.items() if len(key) == 1)})
    sections = {size: [] for size in range(1, order + 1)}
    for key, count in counts.items():
        kept, left = (count - 0.7) / totals[key[:-1]], 0.7 * followers[key] / count or 1
        sections[len(key)].append(f"{np.log10(kept):.4f} {' '.join(key)} {np.log10(left):.4f}")
    lines = ["\\data\\", *(f"ngram {size}={len(each)}" for size, each in sections.items())]
    for size, section in sections.items():
        lines += [f"\\{size}-grams:", *section]
    path.write_text("\n".join([*lines, "\\end\\"]), encoding="utf-8")
    return xb.NGram(path)


def token_models(data):
    """A search with a model of tokens, beside a plain one."""
    random = np.random.default_rng(0)
    words, scores = read_arpa(data / "flashlight_200k_words.arpa").unigrams()
    shares = np.exp(np.float64(scores)) * [word.isascii() and word.isalpha() for word in words]
    drawn = random.choice(words, (3000, 12), p=shares / shares.sum())
    sentence, _, letters = noisy_sentence(data)
    spoken, _, capitals = digits(data)
    cases = {
        "Sentence, a 5-gram of letters": (sentence, letters, map("|".join, drawn), 5),
        "Digits, a 5-gram of letters": (
            *(spoken, capitals),
            *(map("|".join, random.choice(DIGITS, (1000, 3))), 5),
        ),
    }
    for classes in 500, 5000:
        pieces = ["", *(f"{'▁' * (label % 2)}p{label}" for label in range(1, classes))]
        text = random.choice(pieces[1:], (5000, 20)).tolist()
        cases[f"V={classes}, a trigram of pieces"] = synthetic(classes), pieces, text, 3
    print_header("Input", "plain, ms", "with the model, ms", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        for name, (utterances, tokens, text, order) in cases.items():
            lm = write_token_model(Path(folder, "lm.arpa"), text, order)
            runs = {
                each: contenders.ours_with_words(utterances, tokens, lm=each) for each in (None, lm)
            }
            without, fused = race(runs, len(utterances))[1].values()
            print_row(name, f"{without:.3g}", f"{fused:.3g}", f"{fused / without:.2f}x")


def scaling(data):
    """What must not grow: the time with the number of hot words, and a chunk's with the stream."""
    utterances, _, tokens = digits(data)
    runs = {
        count: contenders.ours_with_words(
            utterances, tokens, hotwords=DIGITS + made_up_words(count - 10)
        )
        for count in (10, 100, 1000, 10_000, 100_000)
    }
    print_header("Hot words", *runs)
    print_row("ms an utterance", *(f"{ms:.3g}" for ms in race(runs, len(utterances))[1].values()))

    frames = np.concatenate(utterances)
    chunks = np.split(frames[: len(frames) // 10 * 10], len(frames) // 10)

    decoder = xb.CTCDecoder(tokens, lm=data / "digits.arpa")

    def after(rounds):
        stream = decoder.stream()
        for _ in range(rounds):
            stream.feed(frames)
        return lambda: [stream.feed(chunk).score for chunk in chunks]

    # The short stream is new each time, since timing it makes it longer.
    runs = {"0": lambda: after(0)(), f"{400 * len(frames):,}": after(400)}
    print_header("Frames before", *runs)
    print_row("ms for 10 frames", *(f"{ms:.3g}" for ms in race(runs, len(chunks))[1].values()))


def main():
    tables = {each.__name__: each for each in (plain, words, token_models, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables)
    only = parser.parse_args().only
    if not (folder := os.environ.get("XBACKEND_TEST_DATA")):
        parser.error("set XBACKEND_TEST_DATA to the folder that holds decoding/")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    for name in [only] if only else tables:
        tables[name](Path(folder, "decoding"))


if __name__ == "__main__":
    main()
