"""A corpus gives the same tokens, and takes about the same memory, however long its lines are."""

import base64
import functools
import io
import itertools
import random

import numpy as np
import pytest

from tests.capped import capped
from tests.sampling import in_ci
from zerotrain.errors import InputError
from zerotrain.inputs.text_files import pieces_of_text
from zerotrain.integrations.huggingface import text as corpus
from zerotrain.runtime.allocator.host_memory import tune_allocator

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

PIECE = 2**13
SIZE = 4 * PIECE + 77
KINDS = ["byte_level", "metaspace", "unigram", "wordpiece"]


def make_texts():
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshé", k=draw.randint(1, 9))) for _ in range(200)]
    signs = ["".join(draw.choices("的一是不了人我在有他这为之大来以个中上们。", k=2)) for _ in range(80)]
    texts = {
        "words": "".join(draw.choice(words) + draw.choice([" ", " ", " ", "  ", ", ", "'s\t"]) for _ in range(SIZE)),
        "chinese": "".join(draw.choices(signs, k=SIZE)),
        "base64": base64.b64encode(draw.randbytes(SIZE)).decode(),
        "dna": "".join(draw.choices("ACGT", k=SIZE)),
        "digits": "".join(draw.choices("0123456789", k=SIZE)),
        "one_letter": "AC" + "N" * SIZE,
        "spaces": "".join(word + " " * draw.randrange(PIECE) for word in words),
    }
    return {name: text[:SIZE] for name, text in texts.items()}


TEXTS = make_texts()


@functools.cache
def trained(kind):
    splitters = tokenizers.pre_tokenizers
    if kind == "wordpiece":
        built = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
        built.normalizer = tokenizers.normalizers.BertNormalizer()
        built.pre_tokenizer = splitters.BertPreTokenizer()
        trainer = tokenizers.trainers.WordPieceTrainer(vocab_size=700, special_tokens=["[UNK]"], show_progress=False)
    else:
        built = tokenizers.Tokenizer(tokenizers.models.BPE())
        built.pre_tokenizer = splitters.Metaspace(prepend_scheme="first", split=False)
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, max_token_length=16, show_progress=False)
    if kind == "byte_level":
        # Llama 3 takes digits three at a time, from the beginning of a number.
        digits = splitters.Split(tokenizers.Regex(r"\d{1,3}"), "isolated")
        built.pre_tokenizer = splitters.Sequence([digits, splitters.ByteLevel(add_prefix_space=False)])
    built.train_from_iterator([text[:3000] for text in TEXTS.values()], trainer)
    if kind == "unigram":
        # As in a SentencePiece model, the scores have 32 bits.
        scores = [(token, float(np.float32(-np.log(rank + 9)))) for token, rank in built.get_vocab().items()]
        built.model = tokenizers.models.Unigram([("<unk>", 0.0), *sorted(scores)], 0)
        built.pre_tokenizer = splitters.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=built)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(corpus, "pieces_of_text", functools.partial(pieces_of_text, characters=PIECE))


def stored_tokens(folder, text, tokenizer):
    file = folder / "corpus.txt"
    file.write_bytes(text.encode())
    return np.fromfile(corpus._tokenised([file], tokenizer), "<u4").tolist()


# A unigram model cuts a run of one letter by the run's whole length.
@pytest.mark.parametrize(("kind", "name"), sorted(set(itertools.product(KINDS, TEXTS)) - {("unigram", "one_letter")}))
def test_one_long_line_has_the_tokens_of_the_whole(tmp_path, small_pieces, monkeypatch, kind, name):
    if kind != "wordpiece" or name in ("words", "chinese", "base64"):
        # Every cut has to succeed. In the other texts, WordPiece finds hardly any tokens to compare.
        monkeypatch.setattr(corpus, "_LONGEST_UNCUT", PIECE)
    tokenizer = trained(kind)
    assert stored_tokens(tmp_path, TEXTS[name], tokenizer) == tokenizer.encode(TEXTS[name])


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_encoded_in_the_runs_that_caches_were_built_with(tmp_path, small_pieces, end):
    lengths = random.Random(0).choices([0, 1, 60, 500, PIECE - 1, PIECE, 3 * PIECE], [9, 9, 9, 9, 1, 1, 1], k=150)
    text = "\n".join(TEXTS["words"][:length] for length in lengths)
    runs = iter(functools.partial(io.StringIO(text).readlines, PIECE), [])
    tokenizer = trained("metaspace")
    expected = [token for lines in runs for token in tokenizer.encode("".join(lines))]
    assert stored_tokens(tmp_path, text.replace("\n", end), tokenizer) == expected


def test_a_tokenizer_without_offsets_takes_a_long_line(tmp_path, small_pieces):
    assert stored_tokens(tmp_path, TEXTS["dna"], transformers.ByT5Tokenizer()) == [ord(x) + 3 for x in TEXTS["dna"]]


@pytest.mark.parametrize("pieces", [1, 2])
def test_tokens_that_depend_on_the_far_end_of_the_line_are_never_wrong(tmp_path, small_pieces, pieces):
    def pairs_from_the_end(text):
        return [1] * (len(text) % 2) + [2] * (len(text) // 2)

    file = tmp_path / "a.txt"
    text = "a" * (PIECE // 16 + pieces * PIECE + 1)
    file.write_text(text)
    parts = corpus._tokens(file, pairs_from_the_end)
    if pieces == 1:
        assert list(parts) == [pairs_from_the_end(text)]
    else:
        with pytest.raises(InputError, match=r"a\.txt has a very long line"):
            list(parts)


def test_a_line_that_cannot_be_cut_is_refused_at_the_limit(tmp_path, small_pieces, monkeypatch):
    monkeypatch.setattr(corpus, "_LONGEST_UNCUT", 3 * PIECE)
    with pytest.raises(InputError, match=r"corpus\.txt has a very long line"):
        capped(stored_tokens, tmp_path, "ACGT" * 2**22, trained("wordpiece"), mib=128)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [in_ci("byte_level", "words"), ("metaspace", "dna")])
def test_megabytes_without_a_line_break_fit_under_a_cap(tmp_path, kind, name):
    file = tmp_path / "corpus.txt"
    file.write_text(TEXTS[name] * 350)
    tokenizer = trained(kind)

    def as_in_a_run():
        tune_allocator("lean")
        return corpus._tokenised([file], tokenizer)

    tokens = capped(as_in_a_run, mib=768, seconds=90)
    assert tokens.stat().st_size // 4 == pytest.approx(350 * len(tokenizer.encode(TEXTS[name])), rel=0.001)
