"""Sources of the user's own, mixtures, and the purity that resuming rests on."""

from pathlib import Path

import numpy as np
import pytest

from trainer import data
from trainer.config import Params
from trainer.core.errors import ConfigError, DataError


class Numbers:
    def __init__(self, start: int = 0, size: int = 10, odd_one: int | None = None):
        self.start, self.size, self.odd_one = start, size, odd_one

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        assert type(index) is int
        return [self.start + index] * (2 if index == self.odd_one else 1), index % 3


def source(eval_fraction=None, workers=None, **fields):
    return data.Source.Params().Set(
        source=Params(Numbers, **fields), eval_fraction=eval_fraction, workers=workers
    )


def text(path, **fields):
    return data.Text.Params().Set(**{"path": path, "seq_len": 4} | fields)


@pytest.fixture
def files():
    Path("a.txt").write_text("the quick brown fox jumps over the lazy dog " * 3)
    records = (f'{{"prompt": "{n}+{n}=", "completion": "{2 * n}"}}\n' for n in range(30))
    Path("b.jsonl").write_text("".join(records))
    Path("c.csv").write_text("x,y\n" + "".join(f"{n},{n}.5\n" for n in range(30)))
    np.savez("d.npz", inputs=np.arange(180, dtype=np.uint8).reshape(20, 3, 3), labels=np.arange(20))


KINDS = {
    "text": lambda: text("a.txt"),
    "prompts": lambda: text("b.jsonl"),
    "table": lambda: data.Table.Params().Set(path="c.csv", target="y"),
    "images": lambda: data.Npz.Params().Set(path="d.npz", flip=True, crop_padding=1),
    "source": lambda: source(eval_fraction=0.2, workers=2),
    "mixture": lambda: data.Mixture.Params().Set(
        sources={"a": text("a.txt"), "b": text("b.jsonl")}
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_share_of_any_batch_is_the_same_in_a_new_process(files, kind):
    unbroken = KINDS[kind]().Instantiate()
    whole = unbroken.train_batch(5, np.arange(240))

    for processes, rank in [(1, 0), (2, 1), (4, 2)]:
        positions = np.arange(17 * 8, 240)[rank::processes][::-1]
        resumed = KINDS[kind]().Instantiate().train_batch(5, positions)
        np.testing.assert_equal(resumed, {name: array[positions] for name, array in whole.items()})
    assert (whole["inputs"] != unbroken.train_batch(6, np.arange(240))["inputs"]).any()
    spec = {name: (a.shape, a.dtype) for name, a in unbroken.example_spec().arrays.items()}
    for batch in [whole, *(split[np.arange(1)] for split in unbroken.eval_splits().values())]:
        assert {name: (a.shape[1:], a.dtype) for name, a in batch.items()} == spec


def test_a_source_gives_its_classes_and_eval_sets():
    own = source(0.2).Set(eval_sources={"far": Params(Numbers, start=50, size=3)}).Instantiate()

    assert (own.example_spec().num_classes, own.epoch_size(), len(own.eval_split())) == (3, 8, 2)
    assert own.eval_splits()["far"][np.array([2, 0])]["inputs"].tolist() == [[52], [50]]
    assert source().Set(num_classes=5).Instantiate().example_spec().num_classes == 5
    with pytest.raises(DataError, match="example 2 has the label 2"):
        source().Set(num_classes=2).Instantiate().train_batch(0, np.arange(10))


@pytest.mark.parametrize("workers", [None, 2])
def test_an_example_of_another_shape_is_named(workers):
    with pytest.raises(DataError, match=r"source, example 7 has inputs int32\[2\]"):
        source(odd_one=7, workers=workers).Instantiate().train_batch(0, np.arange(10))


def test_a_source_must_be_random_access_and_give_arrays():
    def stream():
        yield 1

    def words():
        return ["one", "two"]

    for make, message in [(stream, "needs __len__"), (words, "example 0 is 'one'")]:
        with pytest.raises(ConfigError, match=message):
            data.Source(source=Params(make)).epoch_size()


@pytest.mark.quick
def test_a_mixture_keeps_its_proportions_and_each_source_its_epochs():
    sources = {"low": source(size=30), "high": source(start=100, size=10)}
    mixture = data.Mixture(sources=sources, weights={"low": 3, "high": 1})

    for start in (0, 99_960, 10**12):
        inputs = mixture.train_batch(0, start + np.arange(80))["inputs"][:, 0]
        assert (inputs.reshape(-1, 4) >= 100).sum(axis=1).tolist() == [1] * 20
        assert sorted(inputs[:40]) == sorted(inputs[40:]) == [*range(30), *range(100, 110)]
    assert mixture.epoch_size() == 40


def test_a_mixture_is_known_by_its_sources_and_their_shares():
    a, b = source(), source(start=100)
    first = data.Mixture(sources={"a": a, "b": b}).fingerprint()

    assert data.Mixture(sources={"b": b, "a": a}, weights={"a": 2, "b": 2}).fingerprint() == first
    assert data.Mixture(sources={"a": a, "b": b}, weights={"a": 2, "b": 1}).fingerprint() != first
    assert data.Mixture(sources={"a": b, "b": a}).fingerprint() != first


def test_plain_text_gets_masks_beside_packed_documents(files):
    book = text("a.txt", eval_paths={"again": "a.txt"})
    mixture = data.Mixture(sources={"book": book, "sums": text("b.jsonl")})

    evals = mixture.eval_splits()

    assert list(evals) == ["book", "book_again", "sums"]
    assert evals["book"][np.array([0])]["weights"].tolist() == [[1, 1, 1, 1]]
    assert evals["book"][np.array([0])]["positions"].tolist() == [[0, 1, 2, 3]]
    assert mixture.codec.encode("a") == [97]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sources": {}}, "sources is empty"),
        ({"weights": {"a": 1}}, "lacks 'b'"),
        ({"weights": {"a": 1, "b": 1, "c": 1}}, "weights.c is for no source"),
        ({"weights": {"a": 1, "b": 1e-9}}, "below one in 100,000"),
        ({"sources": {"a": text(None), "b": text(None, seq_len=5)}}, "differ in their examples"),
        ({"sources": {"a": text(None), "b": text(None, vocab_size=256)}}, "their tokenizer"),
        ({"sources": {"a": source(), "b": source(size=2)}}, "their number of classes"),
        ({"sources": {"train": source()}}, "Choose another name"),
    ],
)
def test_sources_that_do_not_fit_together_are_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        data.Mixture(**{"sources": {"a": source(), "b": source()}} | fields).example_spec()
