"""Fuzzes the reader and the builder, guided by coverage. It needs `pip install atheris`.

    python tests/fuzz_atheris.py CORPUS_FOLDER -max_total_time=300 -timeout=20 -rss_limit_mb=4096

An input picks a seed file and edits either its decoded graph or the bytes of its msgpack. Each new kind
of failure is printed and its file written to the working folder, and the run goes on.
"""

import struct
import sys
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["graphser"]):
    import fuzzing
    from crafting import packed_graph, with_graph

    for seed in fuzzing.seeds():  # graphser imports late
        fuzzing.exercise(seed, variant=2)

FOUND = set()


def file_for(data):
    seed = fuzzing.seeds()[data[0] % len(fuzzing.seeds())]
    edits = list(struct.iter_unpack("<HBH", data[2:22][: (len(data) - 2) // 5 * 5]))
    if data[1] < 192:
        return fuzzing.mutated(seed, edits)
    packed = bytearray(packed_graph(seed))
    for where, byte, _ in edits:
        packed[where % len(packed)] = byte
    return with_graph(seed, bytes(packed))


def try_one(data):
    if len(data) < 7:
        return
    file = file_for(data)
    try:
        fuzzing.exercise(file, data[1])
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
        if kind not in FOUND:
            FOUND.add(kind)
            traceback.print_exc()
            Path(f"finding-{kind}.gser").write_bytes(file)


if __name__ == "__main__":
    atheris.Setup([*sys.argv, "-max_len=22", "-len_control=0"], try_one)
    atheris.Fuzz()
