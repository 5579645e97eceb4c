"""Ctrl-C, a closed pipe and a full disk."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import legendretron_fast
from legendretron_fast import _interrupts
from legendretron_fast._files.atomic import replacing
from legendretron_fast.cli import main

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and pipes")

MODEL = str(Path(__file__).parents[1] / "fixtures" / "classifier-v1.npz")
SCRIPT = (
    "import sys\nfrom legendretron_fast.cli import main\nsys.exit(main())\n"  # as pip writes it
)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows").write_text("0 1:1\n5 2:1\n" * 5)
    Path("legendretron-fast").write_text(SCRIPT)


def python(*arguments, sigint=signal.SIG_DFL, **options):
    root = str(Path(legendretron_fast.__file__).parents[1])
    return subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, "PYTHONPATH": root, "PYTHONUNBUFFERED": ""},
        preexec_fn=lambda: signal.signal(signal.SIGINT, sigint),
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def closed_pipe(**options):
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w", **options)


@pytest.fixture
def interrupted_torch():
    """Stands in for torch, so that Ctrl-C comes exactly as the slow import begins."""
    Path("torch.py").write_text(
        "import os, signal\nsignal.raise_signal(signal.SIGINT)\nos._exit(7)"
    )


@pytest.mark.parametrize(
    "start",
    [
        "-m legendretron_fast",
        "-m legendretron_fast train rows",
        "-W error -mlegendretron_fast demo",
        "legendretron-fast check",
    ],
)
def test_ctrl_c_while_the_command_starts(interrupted_torch, start):
    done = python(*start.split())
    assert (done.returncode, done.stderr) == (130, "")


def test_a_background_job_still_ignores_ctrl_c(interrupted_torch):
    assert python("-m", "legendretron_fast", "demo", sigint=signal.SIG_IGN).returncode == 7


@pytest.mark.parametrize("start", ["-m theirs legendretron_fast", "theirs/__init__.py"])
def test_a_program_that_imports_the_package_keeps_its_ctrl_c(interrupted_torch, start):
    Path("theirs").mkdir()
    Path("theirs/torch.py").write_text(Path("torch.py").read_text())
    Path("theirs/__init__.py").write_text("import legendretron_fast")
    assert python(*start.split()).stderr.endswith("KeyboardInterrupt\n")


def test_ctrl_c_while_saving_leaves_only_the_old_file(monkeypatch):
    monkeypatch.setattr(os, "_exit", lambda status: pytest.fail("it left without cleaning up"))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    handler = signal.signal(signal.SIGINT, _interrupts._exit)
    try:
        with pytest.raises(KeyboardInterrupt), replacing("rows") as file:
            file.write(b"half")
            signal.raise_signal(signal.SIGINT)
        assert signal.getsignal(signal.SIGINT) is _interrupts._exit
    finally:
        signal.signal(signal.SIGINT, handler)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "argv",
    [
        ["predict", MODEL, "rows"],
        ["predict", MODEL, "rows", "--probabilities"],
        ["train", "rows", "--epochs", "1"],
        ["bench", "--shape", "2x2", "--device", "cpu"],
        ["check"],
        ["demo"],
    ],
    ids=lambda argv: argv[0],
)
def test_a_closed_pipe_ends_each_command_quietly(capsys, monkeypatch, argv):
    with closed_pipe(buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(argv) == 141
    assert capsys.readouterr().err == ""


def test_a_closed_pipe_for_the_error_message(monkeypatch):
    with closed_pipe(buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        assert main(["predict", "missing", "rows"]) == 141


@pytest.mark.slow
def test_python_does_not_complain_of_a_closed_pipe_as_it_exits():
    with closed_pipe() as pipe:
        done = python("legendretron-fast", "--help", stdout=pipe)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_an_error(capsys, monkeypatch):
    Path("rows").write_text("1:1\n")
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["predict", MODEL, "rows"]) == 2
    assert "No space left" in capsys.readouterr().err


def test_a_failed_write_names_the_destination():
    with pytest.raises(OSError, match="No space left on device: 'model'"), replacing("model"):
        raise OSError(28, "No space left on device")
