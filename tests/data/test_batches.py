import numpy as np
import pytest

import quantkit as qk
from quantkit.data.batches import batches, counted_batches
from quantkit.graph.tensors import Signature, TensorType


def takes(dtype="float32", **shapes):
    return Signature({name: TensorType(np.dtype(dtype), shape) for name, shape in shapes.items()})


FREE = takes(x=("n", 3, 4, 5))
X = np.random.default_rng(0).normal(size=(7, 3, 4, 5)).astype(np.float32)


class Reader:
    def __init__(self):
        self.feeds = iter([{"x": X[:4]}, {"x": X[4:]}])

    def get_next(self):
        return next(self.feeds, None)


class TensorWithGradient:
    """Like torch's, it becomes an array only once detached."""

    def __init__(self, values, attached=True):
        self.values, self.attached, self.dtype = values, attached, "torch.float32"

    def detach(self):
        return TensorWithGradient(self.values, attached=False)

    def cpu(self):
        return self

    def __array__(self, dtype=None, copy=None):
        if self.attached:
            raise RuntimeError("requires grad")
        return self.values


FORMS = {
    "array": lambda: X,
    "float64": lambda: X.astype(np.float64),
    "big-endian": lambda: X.astype(">f4"),
    "mapping": lambda: {"x": X, "notes": None},
    "generator": lambda: (part for part in (X[:4], X[4:])),
    "mappings": lambda: [{"x": X[:4], "id": 1}, {"x": X[4:]}],
    "no batch axis": lambda: list(X),
    "stack of batches": lambda: X[:, None],
    "nested lists": lambda: X.tolist(),
    "labelled tuples": lambda: [(X[:4], np.arange(4)), (X[4:], ["a", "b", "c"])],
    "labelled mappings": lambda: [({"x": X}, np.arange(7))],
    "data loader": lambda: [[TensorWithGradient(X), np.arange(7)]],
    "tensor": lambda: TensorWithGradient(X),
    "reader": Reader,
}


@pytest.mark.parametrize("size", ["n", None, 1, 2, 16])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_every_sample_once_in_batches_that_fit(form, size):
    signature = takes(x=(size, 3, 4, 5))
    found = list(counted_batches(FORMS[form](), signature))
    for batch in found:
        signature.check("x", batch.feed["x"])
    np.testing.assert_array_equal(np.concatenate([b.without_repeats(b.feed["x"]) for b in found]), X)


def test_a_fixed_batch_is_filled_from_later_batches_and_last_with_repeats():
    def reusing_one_buffer():
        buffer = np.empty_like(X[0])
        for index, sample in enumerate(X):
            buffer[:] = sample
            yield buffer, index

    first, last = counted_batches(reusing_one_buffer(), takes(x=(4, 3, 4, 5)))
    np.testing.assert_array_equal(first.feed["x"], X[:4])
    np.testing.assert_array_equal(last.feed["x"], X[[4, 5, 6, 4]])
    assert (first.labels.tolist(), last.labels.tolist()) == ([0, 1, 2, 3], [4, 5, 6])


def test_one_array_is_cut_but_a_users_batch_is_not():
    pictures = np.zeros((20, 3, 224, 224), np.float32)
    signature = takes(x=("n", 3, 224, 224))
    assert [len(feed["x"]) for feed in batches(pictures, signature)] == [8, 8, 4]
    assert [len(feed["x"]) for feed in batches([pictures], signature)] == [20]


def test_reads_no_further_than_asked():
    source = iter([X, X, X])
    next(batches(source, FREE))
    assert len(list(source)) == 2


def test_inputs_without_a_batch_axis_go_whole_into_every_batch():
    data = {"limit": 0.5, "anchors": np.ones((100, 2)), "x": np.ones((100, 3))}
    feeds = list(batches(data, takes(limit=(), anchors=(100, 2), x=("n", 3))))
    assert [[x.shape for x in feed.values()] for feed in feeds] == [
        [(), (100, 2), (64, 3)],
        [(), (100, 2), (36, 3)],
    ]


def test_a_value_for_each_sample_fills_a_scalar_input():
    feeds = list(batches({"x": X, "gain": np.arange(7.0)}, takes(x=(1, 3, 4, 5), gain=())))
    assert [feed["gain"].item() for feed in feeds] == list(range(7))
    np.testing.assert_array_equal(np.concatenate([feed["x"] for feed in feeds]), X)


def test_a_square_input_is_never_cut():
    (feed,) = batches(np.eye(100), takes(adjacency=("n", "n")))
    assert feed["adjacency"].shape == (100, 100)


def test_integers_are_converted_only_where_no_value_changes():
    signature = takes("int32", ids=("n", 2))
    assert next(batches(np.array([[1, 2]]), signature))["ids"].dtype == np.int32
    with pytest.raises(qk.DataError, match="int64"):
        next(batches(np.array([[1, 2**40]]), signature))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        (X[:0], "'x' in batch 0 is empty"),
        ([X, X, X * np.nan], "'x' in batch 2 is not finite: it holds NaN"),
        ([X, np.full(X.shape, 1e300)], "'x' in batch 1 is not finite.*too large for float32"),
        (X.transpose(0, 2, 3, 1), "NHWC data for an NCHW model"),
        ([X[0].transpose(1, 2, 0)], "NHWC data for an NCHW model"),
        (np.zeros(X.shape, np.uint8), "raw pixels"),
        (X[:, :2], r"shape \(7, 2, 4, 5\)"),
        ({"input": X}, "'x' is missing.*'input'"),
        ([(X, X, X)], "3 arrays in batch 0"),
        ([None], "NoneType"),
        ([[[1.0], [1.0, 2.0]]], "cannot be made an array"),
        ("photos", "image_folder"),
        (None, "NoneType"),
        (lambda: X, "function"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(qk.DataError, match=message):
        list(batches(data, FREE))


def test_inputs_must_have_equally_many_samples():
    with pytest.raises(qk.DataError, match="'a' has 4, 'b' has 5"):
        list(batches({"a": np.ones((4, 2)), "b": np.ones((5, 2))}, takes(a=("n", 2), b=("n", 2))))


def test_a_short_vector_is_a_wrong_shape_and_not_a_short_batch():
    assert len(list(batches(np.ones((3, 16)), takes(x=(16,))))) == 3
    with pytest.raises(qk.DataError, match=r"shape \(5,\)"):
        list(batches(np.ones(5), takes(x=(16,))))


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_real_data_loader_and_its_labels(torch, dtype):
    samples = torch.tensor(X, dtype=getattr(torch, dtype))
    dataset = torch.utils.data.TensorDataset(samples, torch.arange(7))
    for data in (dataset, torch.utils.data.DataLoader(dataset, batch_size=4)):
        read = list(counted_batches(data, FREE))
        np.testing.assert_array_equal(np.concatenate([batch.feed["x"] for batch in read]), samples.float())
        assert np.concatenate([batch.labels for batch in read]).tolist() == list(range(7))
