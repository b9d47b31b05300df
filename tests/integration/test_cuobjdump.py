"""The reader of GPU code, against NVIDIA's own tools."""

import io
import re
import subprocess
from collections import Counter

from repromatrix.environments import conda
from repromatrix.predict.elf import PTX, SASS, Elf
from repromatrix.predict.wheels import PlainReader

KERNEL = ".version {isa}\n.target sm_{arch}\n.address_size 64\n.visible .entry k() {{ ret; }}\n"


def test_it_agrees_with_cuobjdump_on_what_nvidias_tools_built(tmp_path):
    tools = ["cuda-nvcc-tools", "cuda-cuobjdump"]
    conda.install([p for p in conda.solve(tools, "12.9") if p.name in tools], tmp_path / "cuda")

    def run(*command):
        program = command[0] if command[0] == "cc" else tmp_path / "cuda" / "bin" / command[0]
        return subprocess.check_output([program, *command[1:]], cwd=tmp_path, text=True)

    source = '.section .nv_fatbin,"a"\n'
    for number, architectures in enumerate([["50", "75", "90a"], ["80", "100f"]]):
        images = []
        for arch in architectures:
            (tmp_path / f"{arch}.ptx").write_text(KERNEL.format(isa="8.8", arch=arch))
            run("ptxas", f"-arch=sm_{arch}", f"{arch}.ptx", "-o", f"{arch}.cubin")
            images.append(f"--image3=kind=elf,sm={arch},file={arch}.cubin")
        images.append(f"--image3=kind=ptx,sm={architectures[0]},file={architectures[0]}.ptx")
        run("fatbinary", f"--create={number}.fatbin", "--compress-all", *images)
        source += f'.balign 8\n.incbin "{number}.fatbin"\n'
    (tmp_path / "code.s").write_text(source)
    run("cc", "-shared", "-z", "noexecstack", "code.s", "-o", "code.so")

    data = (tmp_path / "code.so").read_bytes()
    containers = Elf(PlainReader(io.BytesIO(data), len(data))).registered_containers()
    entries = [entry for entries in containers for entry in entries]
    for kind, flag in ((SASS, "--list-elf"), (PTX, "--list-ptx")):
        theirs = re.findall(r"sm_(\d+)", run("cuobjdump", flag, "code.so"))
        assert Counter(str(e.capability) for e in entries if e.kind == kind) == Counter(theirs)
    assert {f"{e.capability}{e.suffix}" for e in entries if e.suffix} == {"90a", "100f"}
    assert {e.version for e in entries if e.kind == PTX} == {"8.8"}
