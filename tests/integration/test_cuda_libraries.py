"""CUDA environments lack only the driver: with NVIDIA's stub of it, their libraries load."""

import contextlib
from pathlib import Path

import pytest

from repromatrix.backends import Reaper
from repromatrix.backends.base import Launch
from repromatrix.backends.docker.backend import DockerBackend
from repromatrix.environments import conda
from repromatrix.environments.build import EnvironmentSpec, built_prefix
from repromatrix.environments.provider import open_matrix
from repromatrix.environments.request import requests_of
from repromatrix.environments.resolve import resolve
from repromatrix.matrix.where import select
from repromatrix.model import Mount
from support.project import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.docker]
IMPORT = "import mxnet; print('CUDA', mxnet.runtime.Features().is_enabled('CUDA'))"
# NVRTC needs no GPU. The headers are found as CuPy finds them for any kernel of its own.
CUPY = """
from cupy._core import core
from cupy.cuda import compiler
options = core.assemble_cupy_compiler_options(())
source = '#include <cuda_fp16.h>\\nextern "C" __global__ void f(__half* x) { *x = 1; }'
program = compiler._NVRTCProgram(source, "f.cu")
assert program.compile((*options, "-arch=compute_75"))[0]
print("all there")
"""
TENSORFLOW = """
import ctypes, tensorflow
built = tensorflow.sysconfig.get_build_info()
ctypes.CDLL("libcudnn.so." + built["cudnn_version"])
for name in "cudart.so.11.0 cublas.so.11 cufft.so.10 cusolver.so.11 cusparse.so.11".split():
    ctypes.CDLL("lib" + name)
print("all there")
"""
ONNXRUNTIME = """
import onnxruntime, subprocess
library = onnxruntime.__path__[0] + "/capi/libonnxruntime_providers_cuda.so"
listed = subprocess.check_output(["ldd", library], text=True).splitlines()
print(*[line for line in listed if "not found" in line and "libcu" in line] or ["all there"])
"""


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("stub")
    name = "cuda-driver-dev_linux-64"
    conda.install([p for p in conda.solve([name], "12.4") if p.name == name], prefix)
    (library,) = prefix.rglob("stubs/libcuda.so")
    library.with_name("libcuda.so.1").symlink_to(library.name)
    return library.parent


@pytest.mark.parametrize(
    ("where", "distribution"),
    [
        (["sockeye=2.3.17", "cuda=11.0"], "mxnet-cu110"),
        (["sockeye=2.3.24", "cuda=11.2"], "mxnet-cu112"),
        (["sockeye=2.1.7", "cuda=10.1"], "mxnet-cu101mkl"),
        (["gluonts=0.8.1", "mxnet=1.7", "cuda=10.1"], "mxnet-cu101"),
        (["gluonts=0.8.1", "mxnet=1.8", "cuda=10.1"], "mxnet-cu101"),
    ],
)
def test_mxnet_imports(engine, stub, tmp_path, where, distribution):
    with in_container(REPOSITORY / "matrix.yaml", where, tmp_path) as (packages, output):
        assert [name for name in packages if "mxnet" in name] == [distribution]
        assert "libcuda.so.1: cannot open" in output(IMPORT)
        assert "CUDA True" in output(IMPORT, stub)


@pytest.mark.parametrize(
    ("cuda", "packages", "script"),
    [
        ("12.4", "cupy: 13.6", CUPY),
        ("12.9", "cupy: 14", CUPY),
        ("11.8", "tensorflow: 2.13", TENSORFLOW),
        ("11.8", "onnxruntime-gpu: 1.18, numpy: '<2'", ONNXRUNTIME),
    ],
    ids=["cupy-13", "cupy-14", "tensorflow", "onnxruntime"],
)
def test_a_framework_finds_its_libraries(project, engine, stub, tmp_path, cuda, packages, script):
    stack = f"{{python: 3.10, cuda: {cuda}, packages: {{{packages}}}}}"
    path = project.matrix(f"stacks: {{s: {stack}}}\ncases: {{c: {{run: [-V]}}}}")
    with in_container(path, [], tmp_path) as (_, output):
        said = output(script, stub)
    assert said.endswith("all there\n"), said


def test_torch_compiles_in_a_container(project, engine):
    project.scripts(
        c="import torch; assert torch.compile(lambda x: x.sin() + 1)(torch.zeros(1)) == 1"
    )
    stack = "{python: 3.11, cuda: none, conda: {pytorch: 2.5, setuptools: any}}"
    project.matrix(f"stacks: {{s: {stack}}}\ncases: {{c: {{run: c.py}}}}")
    assert project.with_engine().run("--backend", "docker")[0]["status"] == "pass"


@contextlib.contextmanager
def in_container(path, where, scratch):
    """Yield a GPU variant's packages, and a function that runs a script in its container."""
    matrix, lock = open_matrix(path, for_any_host=True)
    variant = select(matrix, where)[0].variant
    (request,) = requests_of(matrix.plan, matrix.folder, {variant}).values()
    locked = lock.contents.environments.get(request.key) or resolve(request)
    backend = DockerBackend(Reaper("test", scratch))

    def output(script, *libraries):
        path = ":".join([runtime.variables["LD_LIBRARY_PATH"], *map(str, libraries)])
        variables = {**runtime.variables, "LD_LIBRARY_PATH": path, "HOME": "/tmp"}
        mounts = [Mount(path=str(library)) for library in libraries]
        said = bytearray()
        launch = Launch([runtime.python, "-c", script], Path("/"), variables, "test", mounts)
        container = backend.start(runtime, launch, lambda chunk, _: said.extend(chunk))
        container.wait(300)
        container.close()
        return said.decode()

    with backend.engine.api, built_prefix(EnvironmentSpec.of(request, locked)) as prefix:
        runtime = backend.from_prefix(prefix)
        yield runtime.installed.packages, output
