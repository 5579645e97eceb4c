"""LIBSVM and .npz files as people have them."""

import bz2
import gzip
import io
import lzma
import zipfile

import numpy as np
import pytest
from scipy import sparse

from legendretron_fast._files import files
from legendretron_fast._files.data import Layout, Request

CLEAN = "1 1:0.5 3:-2\n-1 2:1e-3\n7\n1 1:1 2:2 3:3\n"
X = [[0.5, 0, -2], [0, 0.001, 0], [0, 0, 0], [1, 2, 3]]
Y = [1, -1, 7, 1]
FROM_ZERO = "1 0:0.5 2:-2\n-1 1:1e-3\n7\n1 0:1 1:2 2:3\n"

VARIANTS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "byte-order mark": "\ufeff" + CLEAN,
    "two files with marks, joined": "\ufeff" + CLEAN.replace("\n7", "\n\ufeff7"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16, big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "utf-16 in gzip": gzip.compress(CLEAN.encode("utf-16")),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \t\n"),
    "comments": "# título: 1\n" + CLEAN.replace("\n", " # 4:4\n"),
    "latin-1 comment": ("# título\n" + CLEAN).encode("latin-1"),
    "tabs": CLEAN.replace(" ", "\t"),
    "padding": "  " + CLEAN.replace(" ", "   ").replace("\n", " \n "),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "typographic minus": CLEAN.replace("-", "−"),
    "plus labels": "+" + CLEAN.replace("\n7", "\n+7"),
    "float labels": CLEAN.replace("\n7", "\n7.0"),
    "query ids": CLEAN.replace("1 1:", "1 qid:4 1:"),
    "from zero": FROM_ZERO,
    "gzip": gzip.compress(("\ufeff" + CLEAN).encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "joined bzip2": b"".join(bz2.compress(part.encode()) for part in (CLEAN[:9], "", CLEAN[9:])),
    "padded xz": b"".join(lzma.compress(p.encode()) + bytes(4) for p in (CLEAN[:9], CLEAN[9:])),
}


@pytest.fixture
def read(tmp_path):
    def read(content=None, arrays=None, model=None, **request):
        path = tmp_path / "rows"
        if arrays is None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        else:
            with path.open("wb") as file:
                np.savez(file, **arrays)
        return files.read(path, Request(**request), model)

    return read


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_reads_as_the_clean_file(read, name):
    data = read(VARIANTS[name])
    assert (data.X.tolist(), data.y.tolist()) == (X, Y)
    assert data.layout.first_index == (name != "from zero")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cat 1:1", "the label 'cat' is not a number"),
        ("1,2 1:1", "the label '1,2' is not a number"),
        ("0.5 1:1", "the label 0.5 must be a whole number"),
        ("nan 1:1", "the label nan must be"),
        ("1:1 2:1", "it has no label"),
        ("1 0.5 0.25", "'0.5' is not index:value"),
        ("1 1:1 qid:3", "'qid:3' is not index:value"),
        ("1 -1:3", "'-1:3' is not index:value"),
        ("1 99999999999:3", "'99999999999:3' is not index:value with an index from 0 to"),
        ("1 1:0,5", "the value in '1:0,5' is not a number"),
        ("1 1:", "the value in '1:' is not a number"),
        ("1 2:1 1:1", "index 1 follows index 2"),
        ("1 2:1 2:1", "index 2 follows index 2"),
        ("1 2:nan", "feature 2 is nan"),
        ("1 1:1 2:1e999", "feature 2 is inf"),
    ],
)
def test_an_error_names_the_line_and_the_cause(read, line, cause):
    with pytest.raises(ValueError, match=f"rows, line 7: {cause}"):
        read(f"# title\r\n\r\n{CLEAN}{line}\n{CLEAN}")


@pytest.mark.parametrize("content", ["", "# nothing\n", "1\n2\n"])
def test_a_file_without_features_is_refused(read, content):
    with pytest.raises(ValueError, match="has no rows like"):
        read(content)


@pytest.mark.parametrize("name", ["gzip", "bzip2", "xz"])
def test_a_cut_archive_is_refused(read, name):
    with pytest.raises(ValueError, match="damaged or cut short"):
        read(VARIANTS[name][:-9])


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_damage_to_a_later_stream_does_not_shorten_the_file(read, module):
    stream = module.compress(CLEAN.encode())
    for at in (0, 14, len(stream) // 2):
        damaged = stream[:at] + bytes([stream[at] ^ 4]) + stream[at + 1 :]
        with pytest.raises(ValueError, match="rows is damaged"):
            read(stream + damaged + stream)


def test_lines_may_span_the_blocks_that_are_read(read):
    data = read(bz2.compress(VARIANTS["crlf"].encode() * 4000))
    assert (data.X.tolist(), data.y.tolist()) == (X * 4000, Y * 4000)


@pytest.mark.parametrize("trained_from", [None, 0, 1])
def test_rows_for_a_model_may_all_be_zero(read, trained_from):
    data = read("1\n2\n", model=Layout(2, trained_from))
    assert (data.X.tolist(), data.y.tolist()) == ([[0, 0], [0, 0]], [1, 2])
    with pytest.raises(ValueError, match="has no rows like"):
        read("# nothing\n", model=Layout(2, trained_from))


def test_rows_for_a_model_take_its_width_and_first_index(read):
    fewer = read("1 1:5\n", model=Layout(3, 1))
    assert (fewer.X.tolist(), fewer.notes) == ([[5, 0, 0]], [])
    more = read("1 2:5 4:6 9:7\n", model=Layout(3, 1))
    assert more.X.tolist() == [[0, 5, 0]]
    assert "has 2 values in features beyond the 3" in more.notes[0]
    assert read("1 1:5\n", model=Layout(3, 0)).X.tolist() == [[0, 5, 0]]


@pytest.mark.parametrize(
    ("content", "trained_from"), [(FROM_ZERO, 1), (CLEAN, 0), (CLEAN.replace("3:3", "3:3 8:1"), 0)]
)
def test_a_file_that_seems_shifted_needs_its_first_index(read, content, trained_from):
    model = {"model": Layout(3, trained_from)}
    with pytest.raises(ValueError, match=r"line 1: .*--first-index"):
        read(content, **model)
    assert read(content, first_index=1 - trained_from, **model).X.tolist() == X


@pytest.mark.parametrize(("trained", "tested"), [(0, 1), (1, 0)])
def test_a_shift_shows_where_the_first_feature_is_always_zero(read, trained, tested):
    def rows(first):
        return f"1 {first + 1}:1 {first + 3}:2\n2 {first + 3}:1 {first + 4}:5\n" * 10

    training = read(rows(trained))
    assert read(rows(trained), model=training.layout).X.tolist() == training.X.tolist()
    with pytest.raises(
        ValueError, match=f"shifted by one. To match them, give --first-index {tested}"
    ):
        read(rows(tested), model=training.layout)
    training = read(rows(trained), first_index=trained)
    matched = read(rows(tested), model=training.layout, first_index=tested)
    assert matched.X.tolist() == training.X.tolist()


def test_index_zero_is_never_dropped(read):
    with pytest.raises(ValueError, match="line 1: it has index 0, but --first-index is 1"):
        read(FROM_ZERO, first_index=1)


def test_rows_may_have_no_labels(read):
    data = read("1:4 2:5\n2:6\n")
    assert (data.X.tolist(), data.y) == ([[4, 5], [0, 6]], None)


def test_a_wide_file_stays_sparse(read):
    data = read("1 1:1\n2 5000000:2\n")
    assert sparse.issparse(data.X)
    assert (data.X.shape, data.X[1, 4_999_999]) == ((2, 5_000_000), 2)


def test_npz(read):
    data = read(arrays={"X": X, "y": [["a"], ["b"], ["a"], ["c"]]})
    assert (data.X.tolist(), data.y.tolist(), data.layout.first_index) == (X, list("abac"), None)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": X}, r"must hold arrays X and y, but holds \['data'\]"),
        ({"X": Y, "y": Y}, "X must be numbers, rows × features"),
        ({"X": X, "y": Y[1:]}, r"y must have shape \(4,\)"),
        ({"X": [[1, np.nan, 2]]}, r"X\[0, 1\] is nan"),
        (
            {"X": X, "y": np.array(Y, dtype=object)},
            r"plain numbers or strings.* numpy.asarray\(y\).astype\(str\)",
        ),
        ({"X": X, "y": np.array(Y, dtype=complex)}, "y must be whole numbers or strings"),
        ({"X": [[1, 2]]}, "has 2 features, but the model has 3"),
    ],
)
def test_a_bad_npz_is_refused(read, arrays, message):
    with pytest.raises(ValueError, match=message):
        read(arrays=arrays, model=Layout(3))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_flipped_bit_changes_what_an_npz_reads_as(read, save):
    save(file := io.BytesIO(), X=X, y=Y)
    whole = file.getvalue()
    for at in range(len(whole)):
        for bit in (1, 8, 128):
            try:
                data = read(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
            except ValueError as error:
                assert "rows" in str(error)
            else:
                assert (data.X.tolist(), data.y.tolist()) == (X, Y)


@pytest.mark.parametrize(
    ("old", "new"), [(b"(90, 900)", b"(10, 900)"), (b"<f8", b"<f4"), (b"<f8", b">f8")]
)
def test_a_damaged_header_of_a_large_array(read, old, new):
    """zipfile reads a small member to its end at once, and so would notice by itself."""
    np.savez(file := io.BytesIO(), X=np.ones((90, 900)))
    with pytest.raises(ValueError, match="rows is damaged"):
        read(file.getvalue().replace(old, new))


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [("compress_type", 9, "compression method 9"), ("flag_bits", 1, "encrypted")],
)
def test_a_zip_member_that_cannot_be_opened(read, field, value, cause):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("X.npy", b"")
        setattr(archive.filelist[0], field, value)
    with pytest.raises(ValueError, match=f"rows .*{cause}"):
        read(file.getvalue())


def test_arrays_that_are_not_needed_may_hold_anything(read):
    assert read(arrays={"X": X, "notes": np.array([{}])}).X.tolist() == X
