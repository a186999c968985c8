"""What shardfs.load shows while it waits."""

import os
import pty
import re
import sys

import checkpoints
import pytest
import shardfs


def test_a_terminal_gets_a_bar(host, tmp_path, monkeypatch):
    path = checkpoints.small(tmp_path / "m.safetensors")
    screen, line = pty.openpty()
    with open(line, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        patch.setenv("COLUMNS", "100")
        shardfs.load(host.path, "quiet", path, framework="np", progress=False)
        shardfs.load(host.path, "m", path, framework="np")
    shown = b""
    while not shown.endswith(b"\n"):
        shown += os.read(screen, 4096)
    os.close(screen)
    assert re.search(rb"\rm \[#{20}\] 0.00/0.00 GB 100.0% .* left *\r\n$", shown)
    assert b"quiet" not in shown


def test_a_pipe_gets_none(host, tmp_path, capsys):
    shardfs.load(host.path, "m", checkpoints.small(tmp_path / "m.safetensors"), framework="np")
    assert capsys.readouterr().err == ""


def test_the_bar_gives_way_to_the_error_of_the_job(host, tmp_path):
    path = checkpoints.small(tmp_path / "m.safetensors")
    os.truncate(path, path.stat().st_size - 3)
    with pytest.raises(shardfs.JobFailed, match="truncated") as raised:
        shardfs.load(host.path, "m", path, framework="np", progress=True)
    assert raised.value.strerror + "\n" == (host / "jobs/m/error").read_text()


def test_the_bar_keeps_to_the_timeout(host):
    with pytest.raises(TimeoutError):
        shardfs.wait(host.job(), 0.1, progress=True)
