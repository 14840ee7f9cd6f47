"""Real vocabularies give back their tokenizers' text, and take hot words, models and texts."""

import functools

import numpy as np
import pytest
from ctc.search_references import unigrams

import xbackend as xb

pytestmark = pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "google-bert/bert-base-multilingual-cased",
        "openai-community/gpt2",
        "openai/whisper-tiny",
        "FacebookAI/xlm-roberta-base",
    ],
)

TEXTS = [
    "We sailed homeward, unhurriedly. Didn't we?",
    "Zoë paid 25 euros at the café | bar (twice) [sic] #1 @home",
    "Привет, мир! Καλημέρα. नमस्ते दुनिया",
    "안녕하세요 서울에 갑니다",
    "ไปกรุงเทพนะ ok 🙂",
]


@functools.cache
def load(name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = [*tokenizer.convert_ids_to_tokens(range(len(tokenizer))), "<blank>"]
    return tokenizer, tokens, xb.CTCDecoder(tokens, blank=-1)


def logits_of(name, text):
    tokenizer, tokens, _ = load(name)
    ids = tokenizer.encode(text)
    logits = np.zeros((1, 2 * len(ids), len(tokens)), np.float32)
    logits[0, range(0, 2 * len(ids), 2), ids] = logits[0, 1::2, -1] = 30
    return ids, logits


@pytest.mark.parametrize("text", TEXTS)
def test_the_text_is_the_tokenizers_own(name, text):
    (tokenizer, _, decoder), (ids, logits) = load(name), logits_of(name, text)
    kept = [
        each for each in ids if each not in {*tokenizer.all_special_ids} - {tokenizer.unk_token_id}
    ]
    if "whisper" in name:  # Its unknown token is its end mark.
        kept = tokenizer.encode(text, add_special_tokens=False)
    wanted = tokenizer.decode(kept, clean_up_tokenization_spaces=False)
    ((best,),) = decoder(logits)
    assert best.text.split() == [word.text for word in best.words] == wanted.split()


def test_each_chinese_character_is_a_word(name):
    ((best,),) = load(name)[2](logits_of(name, "北京大学")[1])
    assert best.text == "北京大学" and [word.text for word in best.words] == list("北京大学")


def test_hot_words_and_a_model_of_words(name, tmp_path):
    hotwords = {"homeward": 1, "北京": 2, "서울": 4, "we sailed": 8, "home": 16}
    decoder = load(name)[2].replace(hotwords=hotwords)
    ((best,),) = decoder(logits_of(name, "we sailed homeward, 在北京大学 서울에")[1])
    assert best.score - best.ctc_score == pytest.approx(15)
    decoder = decoder.replace(lm=unigrams(tmp_path, "we", "sailed", "homeward"), lm_weight=1)
    ((best,),) = decoder(logits_of(name, "we sailed homeward")[1])
    assert best.lm_score == pytest.approx(3 * 1.5 - 4 * np.log(10))


def test_a_model_of_tokens(name, tmp_path):
    tokenizer, _, decoder = load(name)
    pieces = tokenizer.tokenize("we sailed unhurriedly")
    decoder = decoder.replace(lm=unigrams(tmp_path, *pieces), lm_weight=1)
    ((best,),) = decoder(logits_of(name, "we sailed unhurriedly")[1])
    assert best.lm_score == pytest.approx(3 * 1.5 - (len(pieces) + 1) * np.log(10))


def test_a_transcript_is_cut_as_the_tokenizer_cuts_it(name):
    text = " ".join(TEXTS[::3])
    (words,) = xb.ctc_align_text(logits_of(name, text)[1], [text], load(name)[1], blank=-1)
    assert [word.text for word in words] == text.split()
    assert min(word.confidence for word in words) > 0.99
