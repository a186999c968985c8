"""Writes a 64 MiB checkpoint of random bytes: sample.py PATH."""

import json
import os
import struct
import sys

SIDE, LAYERS = 2048, 16


def main(path: str) -> None:
    size = SIDE * SIDE
    header = {
        f"layers.{i}.weight": {
            "dtype": "I8",
            "shape": [SIDE, SIDE],
            "data_offsets": [i * size, (i + 1) * size],
        }
        for i in range(LAYERS)
    }
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + os.urandom(LAYERS * size))


if __name__ == "__main__":
    main(sys.argv[1])
