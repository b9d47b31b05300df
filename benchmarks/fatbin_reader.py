"""The reader beside cuobjdump, on the same unpacked library. Both must count the same."""

import re
import subprocess
import tempfile
import time
import zipfile
from collections import Counter
from pathlib import Path

from repromatrix.environments import conda
from repromatrix.packages.releases import Releases, download
from repromatrix.predict.elf import PTX, SASS, Elf
from repromatrix.predict.wheels import PlainReader

PROJECT, VERSION, LIBRARY = "mxnet-cu110", "1.8.0.post0", "mxnet/libmxnet.so"
Counts = Counter[tuple[int, int]]


def ours(library: Path) -> Counts:
    with library.open("rb") as file:
        found = Elf(PlainReader(file, library.stat().st_size)).registered_containers()
    counts: Counts = Counter()
    for entries, times in found.items():
        for entry in entries:
            counts[entry.kind, entry.capability] += times
    return counts


def theirs(cuobjdump: Path, library: Path) -> Counts:
    command = [str(cuobjdump), "--list-elf", "--list-ptx", str(library)]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    pieces = re.findall(r"^(ELF|PTX) file.*sm_(\d+)", listing, re.MULTILINE)
    return Counter((SASS if kind == "ELF" else PTX, int(arch)) for kind, arch in pieces)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        conda.install(conda.solve(["cuda-cuobjdump"], "12.9"), folder / "cuda")
        link = next(r.wheels[0] for r in Releases().all(PROJECT) if str(r.version) == VERSION)
        with (
            download(link.file.url, None, [link.index_url]) as file,
            zipfile.ZipFile(file) as archive,
        ):
            library = Path(archive.extract(LIBRARY, folder))
        our_times, their_times = [], []
        for _ in range(3):
            started = time.perf_counter()
            counts = ours(library)
            between = time.perf_counter()
            assert counts == theirs(folder / "cuda/bin/cuobjdump", library), "the counts differ"
            our_times.append(between - started)
            their_times.append(time.perf_counter() - between)
        size = library.stat().st_size / 1e6
    fast, slow = min(our_times), min(their_times)
    print(f"{PROJECT} {VERSION}: {size:.0f} MB, {counts.total()} pieces of GPU code, best of 3")
    print(f"reader {fast * 1000:.1f} ms, cuobjdump {slow:.2f} s: {slow / fast:.0f} times faster")


if __name__ == "__main__":
    main()
