"""Advice belongs to the rule that matched, and quotes the facts of the failure."""

import re
import string
from itertools import chain, product

import pytest

from repromatrix.causes.advice import Setup, facts_about
from repromatrix.causes.classify import classify
from repromatrix.causes.rules import cause_descriptions, rule_book
from repromatrix.causes.tracebacks import split_at_exceptions
from repromatrix.model import CAUSES

NO_KERNEL = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
MXNET = {"mxnet-cu110": "1.8.0.post0"}
MXNET_209 = (
    "Name: Check failed: err == cudaSuccess (209 vs. 0) : rand_generator_seed_kernel "
    "ErrStr:no kernel image is available for execution on the device"
)
OLD_DRIVER = "RuntimeError: The NVIDIA driver on your system is too old (found version 11040)."


def raised_in(package, error):
    frame = f'  File "/env/site-packages/{package}/core.py", line 3, in <module>\n    import more'
    return f"Traceback (most recent call last):\n{frame}\n{error}\n"


@pytest.mark.parametrize(
    ("log", "setup", "said"),
    [
        (NO_KERNEL, Setup(gpu="RTX 5090", cuda="12.4"), "RTX 5090 (sm_120). Use one for CUDA 12.8"),
        (NO_KERNEL, Setup(gpu="RTX 5090", packages={"torch": "2.5.1"}), "torch 2.7+cu128"),
        (NO_KERNEL, Setup(gpu="GTX 1080", cuda="12.8"), "dropped the GTX 1080 (sm_61)"),
        (NO_KERNEL, Setup(gpu="A100", cuda="12.1"), 'rebuild it with TORCH_CUDA_ARCH_LIST="8.0"'),
        (NO_KERNEL, Setup(gpu="V100", cuda="12.1"), "an extension probably lacks"),
        (NO_KERNEL, Setup(), "For a new card"),
        (MXNET_209, Setup(gpu="K80", cuda="11.0", packages=MXNET), "build of mxnet has no kernels"),
        (MXNET_209, Setup(gpu="H100", cuda="11.0", packages=MXNET), "Upgrade this library"),
        (MXNET_209, Setup(), "an old card an older release"),
        (NO_KERNEL, Setup(gpu="K80", cuda="12.1", packages={"jax": "0.4.30"}), "Go back to an"),
        (raised_in("flash_attn", NO_KERNEL), Setup(gpu="T4"), "Turn it off"),
        ("nvcc fatal : Unsupported gpu architecture 'compute_89'", Setup(), "toolkit 11.8"),
        ("nvcc fatal : Unsupported gpu architecture 'compute_30'", Setup(), "dropped sm_30"),
        (OLD_DRIVER, Setup(), "up to 11.4. Install a cu118"),
        (OLD_DRIVER, Setup(cuda="12.1"), "the driver to 525.60.13 or newer"),
        ("requirement error: unsatisfied condition: cuda>=12.6", Setup(), "560.28.03"),
        (
            "ImportError: libcudnn_ops.so.9: undefined symbol: _Z1f",
            Setup(),
            "Unset LD_LIBRARY_PATH",
        ),
        ("OSError: libcudnn.so.8: cannot open shared object file", Setup(), "needs cuDNN 8"),
        ("ImportError: libc.so.6: version `GLIBC_2.34' not found", Setup(), "needs GLIBC_2.34"),
        (
            raised_in("vllm", "ImportError: _C.so: undefined symbol: _ZN3c104cuda3runEv"),
            Setup(packages={"vllm": "0.6.1", "torch": "2.6.0"}),
            "vllm 0.6.1 was built for another torch",
        ),
        (
            "AttributeError: module 'numpy' has no attribute 'float'",
            Setup(packages={"numpy": "1.26.4"}),
            'Install "numpy<1.24"',
        ),
        (
            raised_in("peft", "ImportError: cannot import name 'Thing' from 'transformers.utils'"),
            Setup(packages={"transformers": "4.30.0"}),
            "peft uses a name that the installed transformers 4.30.0 lacks",
        ),
        ("ImportError: Training requires `accelerate>=0.26.0`", Setup(), '"accelerate>=0.26.0"'),
        ("ModuleNotFoundError: No module named 'yaml'", Setup(), "pip install pyyaml"),
        ("OSError: libgomp.so.1: cannot open shared object file", Setup(), "install libgomp1"),
        ("OSError: libcufft.so.11: cannot open shared object file", Setup(), "nvidia-cufft-cu12"),
        (
            "OSError: libshop.so.1: cannot open shared object file",
            Setup(),
            "provides libshop.so.1.",
        ),
        (
            raised_in("torch", "OSError: /x/torchaudio/lib/a.so: undefined symbol: _ZN2at3addEv"),
            Setup(packages={"torch": "1.13.1"}),
            "Install torchaudio 0.13",
        ),
        (
            raised_in("torch", "OSError: /x/ops.so: undefined symbol: _ZN2at3addEv"),
            Setup(),
            "The extension ops was built",
        ),
        (
            "Building wheel for flash-attn: done\nERROR: Failed building wheel for tokenizers",
            Setup(),
            "tokenizers has no wheel",
        ),
        ("AttributeError: module 'time' has no attribute 'clock'", Setup(), "installed Python"),
        (
            "AttributeError: module 'cv2' has no attribute 'face'",
            Setup(packages={"opencv-python": "4.9.0"}),
            "installed opencv-python 4.9.0 lacks",
        ),
        (raised_in("timm", "OSError: odd"), Setup(), "timm failed during an import"),
        ("It used to work.\nOSError: odd", Setup(), "`repromatrix bisect`"),
    ],
)
def test_advice_names_the_facts(log, setup, said):
    assert said in classify(log, setup).advice


def test_a_name_that_is_not_in_the_table_is_never_offered_for_installing():
    advice = classify("ModuleNotFoundError: No module named 'shop_helpers'").advice
    assert "provides shop_helpers" in advice
    assert "pip install" not in advice


@pytest.mark.parametrize(
    "error", ["No module named shop.cart", "cannot import name 'cart' from 'shop' (/work/shop.py)"]
)
def test_only_a_package_is_called_installed(error):
    assert "shop" not in classify(f"ImportError: {error}").advice


def test_the_logs_own_braces_stay_text():
    advice = classify("nvidia-container-cli: device error: {card}: unknown device").advice
    assert 'the GPU "{card}"' in advice


def test_every_cause_is_described():
    assert set(cause_descriptions()) == set(CAUSES)


def test_all_advice_can_be_given():
    """A misspelt fact would only make its advice never apply."""
    error = raised_in("a", raised_in("b", "No module named 'yaml'"))
    setups = [
        Setup("3.11", {"numpy": "2.0", "torch": "2.0"}, "12.1", gpu, None, "535")
        for gpu in ("T4", "K80")
    ]
    setups.append(Setup(packages=MXNET))
    lines = [error, "No module named 'os'", "libz.so not found", "libcudart.so.12 not found"]
    fatal = split_at_exceptions(raised_in("a", "OSError: odd").splitlines())[1]
    known = set()
    for line, setup in product(lines, setups):
        known.update(facts_about(line, fatal, error, error, setup))
    book = rule_book()
    for option in chain(book.unexplained, *(rule.advice for rule in book.rules)):
        groups = [re.compile(text).groupindex for text in (option.error, option.log) if text]
        used = {name for _, name, _, _ in string.Formatter().parse(option.say) if name}
        assert used | set(option.given) <= known.union(*groups), option.say
