import sys
from dataclasses import replace
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import embedkit
from embedkit import EmbedkitError
from embedkit.core.rows import Categorical, Rows
from embedkit.files import write_lock
from embedkit.store.cache import Description, open_cache, write_cache
from tests.makers import shortcut_features, write_csv

FEATURES = shortcut_features(60, 4)


def written(path, features=FEATURES):
    about = Description(
        features.rows,
        features.values.shape[1],
        {"backbone": "made up"},
        None,
        features.head,
        features.early_logits,
    )
    return write_cache(path, about, [(np.arange(len(features.rows)), features.values)])


def everything(cache):
    about = cache.about
    columns = [
        (column.names, column.values()) for column in (about.rows.labels, *about.rows.attributes.values())
    ]
    return (
        cache.values[:].tobytes(),
        about.rows.ids.tolist(),
        about.rows.splits.tolist(),
        list(about.rows.attributes),
        columns,
    )


names = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=12)


@given(st.data(), st.lists(names, min_size=1, max_size=9, unique=True), names, st.integers(1, 5))
def test_round_trip_of_blocks_in_any_order(tmp_path, data, ids, attribute, width):
    size = len(ids)
    values = data.draw(arrays(np.float32, (size, width), elements=st.floats(width=32, allow_nan=False)))
    labels, cues = (data.draw(st.lists(names | st.just(""), min_size=size, max_size=size)) for _ in range(2))
    splits = data.draw(arrays(np.int8, size, elements=st.integers(0, 2)))
    rows = Rows(np.array(ids, object), Categorical.of(labels), {attribute: Categorical.of(cues)}, splits)
    parts = np.array_split(np.array(data.draw(st.permutations(range(size)))), 3)
    cache = write_cache(
        tmp_path / "x.h5", Description(rows, width, {}), [(part, values[part]) for part in parts]
    )
    columns = [(rows.labels.names, labels), (rows.attributes[attribute].names, cues)]
    assert everything(cache) == (values.tobytes(), ids, splits.tolist(), [attribute], columns)


def test_a_cache_with_rows_missing_is_never_written(tmp_path):
    with pytest.raises(EmbedkitError, match="No features were made for r59"):
        write_cache(
            tmp_path / "x.h5", Description(FEATURES.rows, 4, {}), [(np.arange(59), FEATURES.values[:59])]
        )
    assert not list(tmp_path.iterdir())


def test_a_flipped_byte_anywhere_gives_the_right_content_or_a_clear_error(tmp_path):
    expected, content = everything(written(tmp_path / "x.h5")), (tmp_path / "x.h5").read_bytes()
    rng, refused = np.random.default_rng(0), 0
    for place in rng.choice(len(content), 300, replace=False):
        flipped = bytearray(content)
        flipped[place] ^= 1 << rng.integers(8)
        (path := tmp_path / f"{place}.h5").write_bytes(flipped)
        try:
            assert everything(open_cache(path)) == expected
        except EmbedkitError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 50


def test_only_rows_that_are_read_are_checked_until_verify(tmp_path):
    written(path := tmp_path / "x.h5")
    with h5py.File(path, "r+") as file:
        file["features"][7, 0] += 1
    assert np.array_equal(open_cache(path).values[:7], FEATURES.values[:7])
    with pytest.raises(EmbedkitError, match="damaged: the features of r7"):
        embedkit.inspect(path, verify=True)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_cache_cut_short_is_refused(share, tmp_path):
    written(path := tmp_path / "x.h5")
    (cut := tmp_path / "cut.h5").write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(EmbedkitError, match=r"cut\.h5 is (damaged|not an embedkit cache)"):
        open_cache(cut)


def test_a_reader_keeps_its_cache_while_another_is_written(tmp_path):
    reader = written(tmp_path / "x.h5")
    assert (
        written(tmp_path / "x.h5", replace(FEATURES, values=FEATURES.values + 1)).values[0][0]
        == FEATURES.values[0, 0] + 1
    )
    assert np.array_equal(reader.values[:], FEATURES.values)


@pytest.fixture
def labels(tmp_path):
    return write_csv(tmp_path / "m.csv", ["label"], [["a"], ["b"], ["a"]])


def test_import_keeps_the_row_order(labels, tmp_path):
    np.save(tmp_path / "x.npy", values := np.asfortranarray(np.arange(6.0).reshape(3, 2) * 70_000))
    assert np.array_equal(
        embedkit.import_features(tmp_path / "x.npy", labels, tmp_path / "x.h5").values[:], values
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.ones((4, 2)), "has 4 rows, but .* has 3"),
        (np.ones(3), "rows × width"),
        (np.array([[0], [np.nan], [0]]), r"row index 1 \(the first is .*m\.csv, row 3\)"),
        (np.array([[0], [0], [1e300]]), "row index 2"),
        (np.array([[None]] * 3), "not a whole .npy file of numbers"),
    ],
)
def test_import_refuses_bad_arrays_and_keeps_the_old_cache(values, message, labels, tmp_path):
    written(tmp_path / "x.h5")
    np.save(tmp_path / "x.npy", values)
    with pytest.raises(EmbedkitError, match=message):
        embedkit.import_features(tmp_path / "x.npy", labels, tmp_path / "x.h5")
    assert np.array_equal(open_cache(tmp_path / "x.h5").values[:], FEATURES.values)


def test_a_second_writer_is_turned_away(labels, tmp_path):
    with write_lock(tmp_path / "x.h5"), pytest.raises(EmbedkitError, match="Another process is writing"):
        embedkit.import_features(np.ones((3, 2)), labels, tmp_path / "x.h5")
    assert embedkit.import_features(np.ones((3, 2)), labels, tmp_path / "x.h5").about.width == 2


@pytest.mark.skipif(sys.platform == "win32", reason="has no madvise")
def test_scattered_rows_are_announced_only_while_the_disk_is_being_read(run_cache, monkeypatch):
    values, asked, blocks_read = open_cache(run_cache).values, [], [0]
    mapped, whole = values._read_ahead.mapped, run_cache.read_bytes()
    values._read_ahead.mapped = SimpleNamespace(
        madvise=lambda *advice: asked.append(advice) or mapped.madvise(*advice)
    )
    monkeypatch.setattr(
        "resource.getrusage", lambda _: SimpleNamespace(ru_inblock=blocks_read[0], ru_majflt=0)
    )
    rows = values[np.array([0, 50])]
    for row, (_, start, length) in zip(rows, asked, strict=True):
        assert whole[start : start + length].endswith(row.tobytes())
    values[np.array([1, 49])]
    assert len(asked) == 2
    blocks_read[0] += 8
    values[np.array([1, 49])]
    blocks_read[0] += 8
    values[:]  # one sweep needs no help
    assert len(asked) == 4
