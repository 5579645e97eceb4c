import pytest

from legendretron_fast import cli


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, checks its exit status, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def command(*argv, status=0):
        try:
            result = cli.main(list(argv))
        except SystemExit as stop:
            result = stop.code
        captured = capsys.readouterr()
        assert result == status, captured.err
        return captured

    return command
