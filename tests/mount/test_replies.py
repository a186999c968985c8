"""Both clients against a socket that drops connections, or answers oddly."""

import socket
import struct
import subprocess
import threading

import pytest
import shardfs
from harness import BUILD


def reply(version=1, errnum=0, message=b""):
    return struct.pack("<IIi44x968s", 0x53464853, version, errnum, message)


def python_error(folder):
    with pytest.raises(shardfs.ShardfsError) as raised:
        shardfs.attach(folder, framework="np")
    return str(raised.value)


def c_error(folder):
    ran = subprocess.run(
        [BUILD / "tests/attach_probe", folder, "0"], capture_output=True, text=True
    )
    assert ran.returncode > 0
    return ran.stderr


@pytest.mark.parametrize("client_error", [python_error, c_error])
@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([None, b"", None, b"", reply(errnum=2, message=b"the fifth try")], "the fifth try"),
        ([b""] * 5, "without an answer"),
        ([reply(version=2)], "attach protocol 2, and this client 1"),
        ([bytes(1024)], "not that of a shardfs mount"),
    ],
    ids=["restarting", "silent", "later", "foreign"],
)
def test_answers(tmp_path, monkeypatch, client_error, answers, message):
    def serve():
        for answer in answers:
            with listener.accept()[0] as connection:
                if answer is not None:
                    connection.recv(16)
                    connection.sendall(answer)

    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("attach")
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        assert message in client_error(tmp_path)
