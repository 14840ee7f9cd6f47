"""The ARPA reader and the n-gram model. These also run under the sanitizers."""

import bz2
import gzip
import itertools
import math
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from xbackend._kernels.ngram import model as ngram
from xbackend._kernels.ngram.model import read_arpa
from xbackend._native import extension
from xbackend.errors import KernelError, LanguageModelError

TRIGRAM = """\
\\data\\
ngram 1=5
ngram 2=3
ngram 3=1

\\1-grams:
-3\t<unk>\t0
-99\t<s>\t-0.5
-1\t</s>\t0
-0.75\ttea\t-0.25
-1.5\tcafé\t-0.125

\\2-grams:
-0.5\t<s> tea\t-1
-0.25\ttea café\t-2
-0.375\tcafé </s>\t0

\\3-grams:
-0.0625\t<s> tea café

\\end\\
"""
SENTENCE = ["tea", "café", "tea", "milk"]
SCORES = [-0.5, -0.0625, -2 - 0.125 - 0.75, -0.25 - 3, -1]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "model.arpa"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_arpa(path)

    return read


def words_of(model):
    return list(filter(None, model.unigrams()[0]))


def log10_scores(model, words):
    return [score / math.log(10) for score in model.score(words)]


def random_ngrams(generator, words, order, count):
    """{n-gram: (log-probability, back-off)}. Many lack their context, their suffix or both."""
    ngrams = [(word,) for word in words]
    for _ in range(count if order > 1 else 0):
        start = generator.choice(ngrams)[: order - 1]
        added = generator.randint(1, min(3, order - len(start)))
        ngrams.append((*start, *generator.choices(words, k=added)))
    generator.shuffle(ngrams)
    return {
        each: (generator.uniform(-5, 0), generator.choice([0, generator.uniform(-2, 1)]))
        for each in ngrams
    }


def arpa_text(ngrams, order):
    sections = {n: [each for each in ngrams if len(each) == n] for n in range(1, order + 1)}
    lines = ["\\data\\", *(f"ngram {n}={len(section)}" for n, section in sections.items())]
    for n, section in sections.items():
        lines.append(f"\\{n}-grams:")
        for each in section:
            probability, backoff = ngrams[each]
            lines.append(f"{probability}\t{' '.join(each)}\t{backoff or ''}")
    return "\n".join([*lines, "\\end\\"])


def by_definition(ngrams, order, words):
    def score(history, word):
        if (*history, word) in ngrams:
            return ngrams[(*history, word)][0]
        return ngrams.get(history, (0, 0))[1] + score(history[1:], word)

    known = ("<s>", *(word if (word,) in ngrams else "<unk>" for word in words), "</s>")
    return [score(known[max(0, i - order + 1) : i], known[i]) for i in range(1, len(known))]


@pytest.mark.parametrize(
    ("order", "size", "count"),
    [(1, 3, 0), (2, 2, 9), (3, 3, 40), (6, 1, 200), (16, 1, 900), (4, 300, 900)],
)
def test_scores_follow_the_definition_of_backing_off(read, order, size, count):
    for seed in range(8):
        generator = random.Random(seed)
        words = [f"w{index}" for index in range(size)]
        ngrams = random_ngrams(generator, [*words, "<s>", "</s>", "<unk>"], order, count)
        model = read(arpa_text(ngrams, order))
        assert (model.order, sorted(words_of(model))) == (order, sorted(words))
        pieces = generator.choices([*ngrams, ("unheard",)], k=60)
        sentence = list(itertools.chain(*pieces))
        expected = by_definition(ngrams, order, sentence)
        assert log10_scores(model, sentence) == pytest.approx(expected, abs=1e-5)


SAME_MODEL = {
    "clean": TRIGRAM,
    "gzip": gzip.compress(TRIGRAM.encode()),
    "gzip in two members": gzip.compress(TRIGRAM[:99].encode())
    + gzip.compress(TRIGRAM[99:].encode()),
    "BOM and CRLF": "\ufeff" + TRIGRAM.replace("\n", "\r\n"),
    "CR": TRIGRAM.replace("\n", "\r"),
    "spaces": TRIGRAM.replace("\t", "   ").replace("=", " =  ").replace("\n", " \n "),
    "only tabs": TRIGRAM.replace(" ", "\t"),
    "no blank lines": TRIGRAM.replace("\n\n", "\n").strip(),
    "many blank lines": TRIGRAM.replace("\n", "\n\t\n"),
    "preamble": "Data mark: \\data\\\nngram 1=nr\n\\1-grams:\n" + TRIGRAM + "Made in 1999.\n",
    "missing back-offs": TRIGRAM.replace("\t0\n", "\n"),
    "unused back-off": TRIGRAM.replace("<s> tea café", "<s> tea café\t-7"),
    "other numerals": TRIGRAM.replace("-0.5", "-5E-01").replace("-0.25", "-.025e+1"),
    "long numerals": TRIGRAM.replace("-0.75", "-0.75" + "0" * 400).replace("\t0\n", "\t+0.\n"),
    "minus infinity": TRIGRAM.replace("-99", "-inf"),
    "<UNK>": TRIGRAM.replace("<unk>", "<UNK>"),
    "</s> twice": TRIGRAM.replace("1=5", "1=6").replace("-0.75\t", "-7\t</s>\t-1\n-0.75\t"),
    "empty order": TRIGRAM.replace("ngram 3=1", "ngram 3=1\nngram 4=0"),
}


@pytest.mark.parametrize("name", SAME_MODEL)
@pytest.mark.parametrize("chunk", [9, 1 << 18])
def test_files_as_people_save_them(read, monkeypatch, name, chunk):
    monkeypatch.setattr(ngram, "_CHUNK_CHARACTERS", chunk)
    model = read(SAME_MODEL[name])
    assert words_of(model) == ["tea", "café"]
    assert log10_scores(model, SENTENCE) == pytest.approx(SCORES)


def test_a_probability_of_zero_and_a_missing_unk_stay_finite(read):
    text = TRIGRAM.replace("1=5", "1=4").replace("-3\t<unk>\t0\n", "").replace("-1.5", "-inf")
    assert log10_scores(read(text), ["milk", "café"])[:2] == pytest.approx([-5.5, -99])
    rarer = text.replace("-0.75", "-7")
    assert log10_scores(read(rarer), ["milk"])[0] == pytest.approx(-7.5)


def test_only_spaces_and_tabs_part_words(read):
    word = "10\u00a0000\u3000\u2028\x85\x0c"
    assert words_of(read(TRIGRAM.replace("café", word))) == ["tea", word]


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("\\data\\", "data", 22, "not an ARPA file"),
        ("\\data\\", "iARPA\n\\data\\", 1, "compile-lm"),
        ("\\data\\", "\n" * 2**20 + "\\data\\", 2**20 + 1, "first 1048576 bytes have no line"),
        ("ngram 1=5\nngram 2=3\nngram 3=1\n", "", 3, 'expected "ngram 1="'),
        ("2=3", "3=3", 3, 'expected "ngram 2="'),
        ("2=3", "2=-3", 3, 'found "ngram 2=-3"'),
        ("1=5", "1=50000001", 2, "limit of 50000000 words"),
        ("2=3", "2=" + "9" * 30, 3, "limit of 2000000000 n-grams"),
        ("3=1", "3=1" + "".join(f"\nngram {n}=0" for n in range(4, 18)), 18, "limit of 16 words"),
        ("2=3", "2=1999999990", 18, "2-grams end after 3, but the header declares 1999999990"),
        ("2=3", "2=2", 16, "declares 2 2-grams"),
        ("ngram 3=1\n", "", 17, "calls for \\end\\ here"),
        ("\\2-grams:", "\\3-grams:", 13, "calls for \\2-grams: here"),
        ("\t<s>\t", "\t<S>\t", 13, "end without <s>"),
        ("\t</s>\t", "\t</S>\t", 13, "end without </s>"),
        ("-0.75", "-0,75", 10, 'log-probability such as -1.5, but found "-0,75"'),
        ("-0.75", "nan", 10, 'found "nan"'),
        ("-0.75", "-1e", 10, 'found "-1e"'),
        ("-0.75", "0.75", 10, '"0.75" is positive'),
        ("-0.125", "inf", 11, 'after the 1-gram, but found "inf"'),
        ("-0.125", "-1 -2", 11, 'after the 1-gram, but found "-1 -2"'),
        ("tea café\t-2", "tea", 15, "too few words for a 2-gram"),
        ("tea café\t-2", "tea cafe", 15, '"cafe" is not among the 1-grams'),
        ("tea café\t-2", "tea x" + "é" * 99, 15, 'é..." is not among'),
        ("tea café\t-2", "<s> tea", 15, "repeats an earlier 2-gram"),
        ("\tcafé\t", "\ttea\t", 11, "repeats an earlier 1-gram"),
        ("\tcafé\t", "\t" + "e" * 2**16 + "\t", 11, "longer than 65536 bytes"),
        ("\\end\\\n", "\\end\\\n" + TRIGRAM, 22, "a second model"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_gets_its_line(read, old, new, line, message):
    with pytest.raises(
        LanguageModelError, match=f"model.arpa, line {line}: .*{re.escape(message)}"
    ):
        read(TRIGRAM.replace(old, new))


def test_a_file_that_is_cut_anywhere_is_refused(read):
    for end in range(len(TRIGRAM) - 1):
        with pytest.raises(LanguageModelError, match="cut short" if end > 5 else "not an ARPA"):
            read(TRIGRAM[:end])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"mmap lm http://kheafield.com/code format version 5\n\0\xff", "KenLM binary.* ARPA file"),
        (b"Trie Language Model\x03\xff\x01", "Sphinx's binary.*sphinx_lm_convert"),
        (b"\x11\0\0\0Darpa Trigram LM\0\xff", "Sphinx's binary"),
        (TRIGRAM.encode("latin-1"), "line 11: this is not UTF-8"),
        (TRIGRAM.encode("utf-16"), "line 1: this is not UTF-8"),
        (bz2.compress(TRIGRAM.encode()), "any archive other than gzip"),
        (SAME_MODEL["gzip"][:-20], "gzip file that is cut short"),
        (SAME_MODEL["gzip"][:-8] + bytes(8), "CRC check failed"),
        (SAME_MODEL["gzip"][:10] + b"\xff" * 99, "corrupt"),
    ],
    ids=range(9),
)
def test_other_kinds_of_file(read, monkeypatch, content, message):
    monkeypatch.setattr(ngram, "_CHUNK_CHARACTERS", 24)
    with pytest.raises(LanguageModelError, match=message):
        read(content)


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(FileNotFoundError, match=re.escape(str(tmp_path / "model"))):
        read_arpa("~/model")
    with pytest.raises(LanguageModelError, match="Is a directory"):
        read_arpa(tmp_path)
    with pytest.raises(TypeError, match="path of an ARPA file"):
        read_arpa(0)
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        pipe.write(SAME_MODEL["gzip"])
    with open(reading):
        assert read_arpa(f"/dev/fd/{reading}").order == 3


def test_without_the_extension_the_error_says_how_to_get_it(read, monkeypatch):
    monkeypatch.setattr(extension, "native", None)
    with pytest.raises(KernelError, match=re.escape(extension.kernel_path().reason)):
        read(TRIGRAM)


def test_threads_read_and_score_at_once(read):
    model = read(TRIGRAM)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda each: each.score(SENTENCE), pool.map(read_arpa, [model.path] * 8))
    assert list(results) == [model.score(SENTENCE)] * 8


def test_the_entry_points_check_their_arguments(read):
    native = extension.native
    with pytest.raises(ValueError, match="handle is of the wrong kind"):
        native.ngram_order(object())
    with pytest.raises(TypeError):
        native.ngram_score(read(TRIGRAM).handle, (1,))
    with pytest.raises(TypeError):
        native.read_arpa(str)


def test_a_mutated_file_gives_finite_scores_or_an_error_with_its_line(read):
    generator, outcomes = random.Random(0), set()
    pieces = re.split(r"(\s)", TRIGRAM)
    for _ in range(400):
        mutated = pieces.copy()
        for _ in range(generator.randint(1, 2)):
            choices = [*pieces, "", "\0", "1e38", "-1e300", "9" * 400]
            mutated[generator.randrange(len(pieces))] = generator.choice(choices)
        try:
            outcomes.add(all(map(math.isfinite, read("".join(mutated)).score(SENTENCE))))
        except LanguageModelError as error:
            outcomes.add("line" if re.search(r", line \d+: ", str(error)) else str(error))
    assert outcomes == {True, "line"}
