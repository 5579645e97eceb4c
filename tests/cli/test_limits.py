"""Files that would exhaust the memory or the time are refused, by name."""

import bz2
import gzip
import io
import lzma
import os
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from legendretron_fast._files import files, limits, npz, text
from legendretron_fast._files.data import Request
from legendretron_fast.cli import main
from legendretron_fast.estimators import LegendreTronClassifier, _fitted, _problem

MODEL = str(Path(__file__).parents[1] / "fixtures" / "classifier-v1.npz")
ROWS = b"1 1:1\n2 2:1\n"
READERS = [files.read, LegendreTronClassifier.load]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows").write_bytes(ROWS * 5)


def refused(read, message, mebibytes=8):
    tracemalloc.start()  # numpy reports its arrays too, touched or not
    try:
        with pytest.raises(ValueError, match=message):
            read("big")
        assert tracemalloc.get_traced_memory()[1] < mebibytes * 2**20
    finally:
        tracemalloc.stop()


def claim(shape, descr, honest_directory):
    """An archive with the header of such an array, and none of its data."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": descr, "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile("big", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("X.npy", header.getvalue())
        if not honest_directory:
            archive.filelist[0].file_size += int(np.prod(shape)) * np.dtype(descr).itemsize


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_line_of_gigabytes(module):
    Path("big").write_bytes(module.compress(ROWS) + module.compress(b"7" * 2**20) * 4096)
    refused(files.read, "big, line 3: it is longer than the limit of 16,777,216", mebibytes=24)


@pytest.mark.parametrize("ending", ["", "\n", "\r\n2 1:1"])
def test_a_line_may_reach_the_limit(monkeypatch, ending):
    monkeypatch.setattr(limits, "LINE_LENGTH", 2 * text._BLOCK)
    line = "1 1:" + "7".rjust(limits.LINE_LENGTH - 4, "0")
    Path("big").write_bytes(f"3 1:3\n{line}{ending}".encode())
    assert files.read("big").X[:2].tolist() == [[3], [7]]
    Path("big").write_bytes(f"3 1:3\n{line}0{ending}".encode())
    refused(files.read, "big, line 2: it is longer")


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("EXPANSION_FROM", "big has more text than the limit of .* decompress it"),
        ("BYTES", "big has more text than the limit of 1,000,000 characters$"),
        ("LINES", "big has more lines than the limit of 1,000,000"),
    ],
)
def test_too_many_rows_are_refused_before_any_is_parsed(monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 10**6)
    Path("big").write_bytes(gzip.compress(b"no row\n" + ROWS * 10**6))
    refused(files.read, message)


def test_too_many_cells_are_refused_before_any_is_parsed():
    Path("big").write_text(",".join(f"x{i}" for i in range(5000)) + "\n" + "1\n" * 500_000)
    with pytest.raises(ValueError, match="big has 2,500,005,000 cells, and the limit is"):
        files.read("big", Request("x0"))


def test_a_plain_file_is_refused_by_its_size(monkeypatch):
    monkeypatch.setattr(limits, "BYTES", 11)
    Path("big").write_bytes(ROWS)
    refused(files.read, "big has 12 bytes, and the limit is 11")


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="names a pipe by its descriptor")
def test_a_pipe_is_read_once_within_the_limits(monkeypatch):
    def piped(content):
        reader, writer = os.pipe()
        with open(reader, "rb"):
            with open(writer, "wb") as file:
                file.write(content)
            return files.read(f"/dev/fd/{reader}")

    monkeypatch.setattr(limits, "LINES", 2)
    assert piped(bz2.compress(ROWS)).y.tolist() == [1, 2]
    with pytest.raises(ValueError, match="more lines than the limit of 2"):
        piped(ROWS + b"3")
    with pytest.raises(ValueError, match="is a pipe"):
        piped(Path(MODEL).read_bytes()[:99])


def test_the_feature_index():
    Path("big").write_text(f"1 1:1\n2 {2**27}:1\n")
    assert files.read("big").X.shape == (2, 2**27)
    Path("big").write_text(f"1 1:1\n2 {2**27 + 1}:1\n")
    refused(files.read, "big, line 2: the feature index 134217729 is above the limit of 134,217,")


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("shape", "descr", "honest_directory", "message"),
    [
        ((10**6, 10**6), "<f8", True, "big: X has 1,000,000,000,000 entries, and the limit is"),
        ((10**12, 0), "<f8", True, "big: X has .* entries"),
        ((10**12,), "<U0", True, "big: X has .* entries"),
        ((10**4, 10**4), "<f8", True, "big is .*damaged.*: X has 0 bytes, but float64"),
        ((-1, 8), "<f8", True, "big is .*damaged"),
        ((10**6,), "<U100000", False, "big has 400,000,000,128 bytes once decompressed, and the"),
    ],
)
def test_an_array_that_claims_a_huge_shape(read, shape, descr, honest_directory, message):
    claim(shape, descr, honest_directory)
    refused(read, message)


@pytest.mark.parametrize("read", READERS)
def test_an_array_header_of_many_megabytes(read):
    with zipfile.ZipFile("big", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("X.npy", b"\x93NUMPY\2\0" + (2**24).to_bytes(4, "little") + bytes(2**24))
    refused(read, "big is .*damaged")


@pytest.mark.skipif(not hasattr(os, "sysconf"), reason="asks the system for its memory")
def test_what_is_within_the_limits_must_fit_the_machine(monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 2**15)
    claim((2**14, 2**14), "|u1", honest_directory=False)
    refused(files.read, "big needs 2.0 GiB, and this machine has 1.0 GiB")
    with pytest.raises(ValueError, match=r"big has 33,554,432 features .* needs 2.0 GiB"):
        limits.check_model("big", 2**25, 2)


def test_labels_that_are_ids(capsys):
    np.savez("big.npz", X=np.ones((2**20 + 1, 1), dtype=bool), y=np.arange(2**20 + 1))
    assert main(["train", "big.npz"]) == 2
    assert "big.npz has 1,048,577 classes, and the limit is 1,048,576" in capsys.readouterr().err


@pytest.mark.parametrize("allocate", [bytearray, np.empty, torch.empty])
@pytest.mark.parametrize(
    ("argv", "module", "step", "task"),
    [
        (["train", "rows"], text, "_decompressed", "read rows"),
        (["train", "rows"], _problem, "train", "train on rows"),
        (["predict", MODEL, "rows"], npz, "read", f"read {MODEL}"),
        (["predict", MODEL, "rows"], _fitted.named_losses, "build", f"read {MODEL}"),
        (["predict", MODEL, "rows"], _fitted, "linear_scores", f"apply {MODEL} to rows"),
    ],
    ids=["data", "training", "model", "loss", "prediction"],
)
def test_running_out_of_memory_names_the_file(
    monkeypatch, capsys, allocate, argv, module, step, task
):
    def fail(*args, **options):
        allocate(2**58)

    monkeypatch.setattr(module, step, fail)
    assert main(argv) == 2
    assert f"error: not enough memory to {task}" in capsys.readouterr().err
