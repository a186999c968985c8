"""Runs one command of a unit where systemd is not init: unit.py FILE KEY.

For the ExecStart of a Type=notify unit, it waits for READY=1 from that process, and prints its id.
"""

import os
import re
import shlex
import socket
import struct
import subprocess
import sys
from pathlib import Path

path, key = sys.argv[1:]
unit = dict(re.findall(r"(?m)^(\w+)=-?(.*)", Path(path).read_text()))
settings = [
    *shlex.split(unit["Environment"]),
    *Path(unit["EnvironmentFile"]).read_text().splitlines(),
]
env = {"PATH": os.environ["PATH"], **dict(setting.split("=", 1) for setting in settings)}

command = []
for word in shlex.split(unit[key]):
    if re.fullmatch(r"\$\w+", word):
        command += env[word[1:]].split()
    else:
        command.append(re.sub(r"\$\$|\$\{(\w+)\}", lambda m: env[m[1]] if m[1] else "$", word))

if (key, unit["Type"]) != ("ExecStart", "notify"):
    sys.exit(subprocess.run(command, env=env).returncode)

with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
    listener.bind(env.setdefault("NOTIFY_SOCKET", os.path.abspath("notify")))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    main = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
    message = b""
    while b"READY=1" not in message.split():
        message, [(_, _, sender)], _, _ = listener.recvmsg(4096, 64)
    assert struct.unpack("3i", sender)[0] == main.pid
    print(main.pid)
