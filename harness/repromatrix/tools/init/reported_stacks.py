"""Drafting stacks from a bug report: the reporter's, its CPU version, and the newest release."""

import datetime
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from repromatrix.environments import conda
from repromatrix.errors import HarnessError, UnavailableError
from repromatrix.packages.frameworks import Framework, cuda_runtimes, framework_of, plain_name
from repromatrix.packages.releases import Release
from repromatrix.tools.explain.environment import ReportedBuild, ReportedEnvironment
from repromatrix.tools.init.drafts import DraftStack, DraftValue, guess, python_for
from repromatrix.tools.init.reported_pins import Needs, Pins, ReleaseLookup, choose_pins
from repromatrix.util.versions import major_minor, parse_version, satisfies

_PYTHON_IN_A_PATH = re.compile(r"[/\\][Pp]ython(3)\.?(\d{1,2})[/\\]")
_PIP_CONFLICT = re.compile(r", but you have ([\w-]+) \S+ which is incompatible")
_CPU = DraftValue("none")
_AFTER_RELEASE = datetime.timedelta(days=30)


def draft_stacks(
    environment: ReportedEnvironment, lines: Sequence[str], needs: Needs, day: str | None
) -> list[DraftStack]:
    lookup = ReleaseLookup()
    pins = choose_pins(environment, lines, needs, lookup)
    unpinned = [name for name, value in pins.packages.items() if value.text == "any"]
    firsts = [first for name in unpinned for first in (lookup.releases(name) or [])[:1]]
    released = _last_day([*pins.releases.values(), *firsts]) if pins.releases else None
    python = _reported_python(environment, lines) or _python_that_suits(
        pins.releases.values(), day or released, "the report names none"
    )
    clashing = _PIP_CONFLICT.findall("\n".join(lines))
    reported = DraftStack(
        name="reported",
        about="what the reporter had",
        python=python,
        as_of=DraftValue(day) if day else _as_of(released, python, "the newest of these pins"),
        packages=pins.packages,
        override=tuple(
            name for name in pins.packages if name not in pins.wanted or name in clashing
        ),
        remarks=(*pins.left_out, *pins.remarks),
        left_out=tuple(pins.left_out),
    )
    framework = framework_of(pins.build.distribution) if pins.build else None
    if framework and framework.name not in pins.packages:
        framework = None
    cuda = _reported_cuda(environment, pins.build, framework)
    stacks = _on_each_device(reported, "cpu-twin", framework, cuda)
    stacks = [_keep_mkl(stack, pins.build, framework) for stack in stacks]
    if newest := _newest(reported, pins, needs.imported, lookup):
        cuda = _newest_cuda(newest, framework, cuda)
        older = reported.packages[framework.name].text if framework else None
        stacks += _on_each_device(newest, "newest-cpu", framework, cuda, older)
    else:
        stacks[0] = _remark(stacks[0], "There is no newer release to compare these with.")
    if lookup.outage:
        stacks[0] = _remark(stacks[0], "The index did not answer, so no release here was checked.")
    return stacks


def _remark(stack: DraftStack, remark: str) -> DraftStack:
    return replace(stack, remarks=(*stack.remarks, remark))


def _reported_python(environment: ReportedEnvironment, lines: Sequence[str]) -> DraftValue | None:
    if environment.python and parse_version(environment.python):
        python = DraftValue(major_minor(environment.python))
    elif found := next(filter(None, map(_PYTHON_IN_A_PATH.search, lines)), None):
        python = guess(f"{found[1]}.{found[2]}", "from a path in the report")
    else:
        return None
    if satisfies(python.text, ">=3.6"):
        return python
    return guess("3.6", f"the oldest that can be built; the report has {python.text}")


def _python_that_suits(releases: Iterable[Release], day: str | None, why: str) -> DraftValue:
    """Pick the usual Python of that day, or the nearest that all releases support."""
    usual = int(python_for(day).split(".")[1])
    minors = sorted(range(6, usual + 6), key=lambda minor: abs(minor - usual))
    needed = [release for release in releases if release.wheels]
    suited = (
        f"3.{minor}" for minor in minors if all(r.has_wheel_for(f"3.{minor}") for r in needed)
    )
    return guess(next(suited, f"3.{usual}"), why)


def _last_day(releases: Iterable[Release]) -> str | None:
    return max((release.day for release in releases if release.day), default=None)


def _as_of(released: str | None, python: DraftValue, what: str) -> DraftValue | None:
    """Pick a day soon after `released`, but not before most projects had wheels for this Python."""
    if released is None:
        return None
    settled = datetime.date.fromisoformat(released) + _AFTER_RELEASE
    wheels = datetime.date(2012 + int(python.text.split(".")[1]), 3, 1)
    if max(settled, wheels) >= datetime.date.today():
        return None
    if wheels > settled:
        return guess(wheels.isoformat(), f"when wheels for Python {python.text} had become common")
    return guess(settled.isoformat(), f"a month after {what} came out")


def _reported_cuda(
    environment: ReportedEnvironment, build: ReportedBuild | None, framework: Framework | None
) -> DraftValue | None:
    """Return the CUDA version of the reporter's build; None for a CPU build or if unknown."""
    if not (build and framework) or build.cuda == "none":
        return None
    default = framework.default_cuda_of(build.version)
    is_own_build = build.local and not build.local.startswith("cu")  # such as NGC's
    if default and is_own_build and build.cuda not in (None, *framework.default_cuda.values()):
        return guess(default, f"the default build's; the reporter's own was for CUDA {build.cuda}")
    if build.cuda and ".dev" in build.version and build.cuda != default:
        return guess(build.cuda, "the nightly's, which the release may have no build for")
    if build.cuda:
        return DraftValue(build.cuda)
    major = _cuda_major(environment, build)
    if not (environment.gpu or environment.driver or environment.mentioned_cuda or major):
        return None
    if default:
        doubt = "the report does not say"
        if environment.mentioned_cuda not in (None, default):
            doubt = f"the report's CUDA {environment.mentioned_cuda} may be only the toolkit's"
        return guess(default, f"the default build's; {doubt}")
    return _cuda_on_the_host(environment, major or ("12" if framework.gpu_plugin else None))


def _cuda_major(environment: ReportedEnvironment, build: ReportedBuild) -> str | None:
    """Read it from `cupy-cuda12x`, `jax-cuda12-plugin` or jaxlib's `0.4.13+cuda12.cudnn89`."""
    family = plain_name(build.distribution)
    own = (f"{n} {version}" for n, version in environment.packages.items() if n.startswith(family))
    found = re.search(r"[-+]cuda(1\d)(?!\d)", " ".join(own))
    return found[1] if found else None


def _cuda_on_the_host(environment: ReportedEnvironment, major: str | None) -> DraftValue | None:
    runtimes = cuda_runtimes(environment.packages)
    known = {f"{name}'s version": version for name, version in runtimes.items()}
    known |= {"nvcc's version": environment.nvcc_cuda or ""}
    known |= {"the CUDA that it mentions": environment.mentioned_cuda or ""}
    for source, version in known.items():
        if version and satisfies(version, major or "any"):
            return guess(version, f"{source}; the report does not give the build's")
    return guess(f"{major}.2", f"some CUDA {major}") if major else None


def _keep_mkl(
    stack: DraftStack, build: ReportedBuild | None, framework: Framework | None
) -> DraftStack:
    """Keep the reporter's MKL build: `mxnet-cu101mkl` belongs to `mxnet-mkl`, not `mxnet`."""
    plain = framework.builds(build.distribution, "none") if build and framework else []
    if not (plain and framework):
        return stack
    renamed = {plain[0].name if n == framework.name else n: v for n, v in stack.packages.items()}
    return replace(stack, packages=renamed)


def _newest(
    reported: DraftStack, pins: Pins, imported: list[str], lookup: ReleaseLookup
) -> DraftStack | None:
    """Draft a stack with the newest release of the imported framework, or else of all imports."""
    frameworks = [name for name in pins.wanted if framework_of(name) and name in imported][:1]
    subjects = frameworks or pins.wanted or list(pins.packages)
    releases = {name: found for name in subjects if (found := lookup.release(name, "any"))}
    versions = {name: release.version.base_version for name, release in releases.items()}
    if all(reported.packages[name].text in ("any", versions.get(name)) for name in subjects):
        return None
    released = _last_day(releases.values())
    python = _python_that_suits(releases.values(), released, "one that these releases support")
    as_of = _as_of(released, python, "that release")
    if as_of and reported.as_of and reported.as_of.text > as_of.text:
        as_of = reported.as_of
    packages = {
        name: DraftValue(versions.get(name, "any"))
        for name in reported.packages
        if name in (*subjects, *pins.wanted, *pins.optional, "numpy")
    }
    about = f"the newest {', '.join(subjects)}"
    return DraftStack("newest", about, python, as_of=as_of, packages=packages)


def _newest_cuda(
    newest: DraftStack, framework: Framework | None, reported: DraftValue | None
) -> DraftValue | None:
    if not (reported and framework):
        return None
    if default := framework.default_cuda_of(newest.packages[framework.name].text):
        return DraftValue(default, "the CUDA of the default build")
    return guess(reported.text, "the reporter's, which this release may have no build for")


def _on_each_device(
    stack: DraftStack,
    twin: str,
    framework: Framework | None,
    cuda: DraftValue | None,
    after: str | None = None,
) -> list[DraftStack]:
    """Return one stack for CPU and GPU, or two if the CPU build has another source."""
    if framework is None:
        return [stack]
    on_cpu = _cpu_build(stack, framework, after)
    if cuda is None:
        return [on_cpu]
    if on_cpu == replace(stack, cuda=(_CPU,)):
        about = f"{stack.about}; `cuda: none` is its CPU twin"
        return [replace(stack, about=about, cuda=(_CPU, cuda))]
    about = f"{stack.name}, with no GPU"
    remarks = tuple(remark for remark in on_cpu.remarks if remark not in stack.remarks)
    return [replace(stack, cuda=(cuda,)), replace(on_cpu, name=twin, about=about, remarks=remarks)]


def _cpu_build(stack: DraftStack, framework: Framework, after: str | None) -> DraftStack:
    if framework.cpu is None:
        packages = {name: v for name, v in stack.packages.items() if name != framework.name}
        without = replace(stack, cuda=(_CPU,), packages=packages)
        return _remark(without, f"{framework.name} has no CPU build, so it is left out.")
    if framework.conda is None:
        return replace(stack, cuda=(_CPU,))
    if from_conda := _from_conda_forge(stack, framework, after):
        return from_conda
    # `cuda: none` would need the framework's own index, which a mirror of the usual one lacks.
    return _remark(
        replace(stack, cpu_only=True),
        f"conda-forge offered no CPU build of this {framework.name}, so this is the index's own, "
        "of several GB. Add `cuda: none` to take the small one from the project's index.",
    )


def _from_conda_forge(
    stack: DraftStack, framework: Framework, after: str | None
) -> DraftStack | None:
    """Switch the stack to conda-forge's CPU build of the same release, if there is one.

    conda-forge lags behind the index, so with `after` any release newer than that is accepted.
    """
    assert framework.conda
    members = [name for name in (framework.name, *framework.companions) if name in stack.packages]
    moved = {framework.conda if n == framework.name else n: stack.packages[n] for n in members}
    if after:
        moved[framework.conda] = DraftValue(after if after == "any" else f">{after}")
    specs = [
        conda.spec(name, value.text, "cpu*" if name == framework.conda else "")
        for name, value in moved.items()
    ]
    try:
        solved = conda.solve([conda.spec("python", stack.python.text), *specs], None)
    except (UnavailableError, HarnessError):
        return None
    if after:
        version = next(package.version for package in solved if package.name == framework.conda)
        moved[framework.conda] = DraftValue(version, "the newest on conda-forge")
    packages = {name: value for name, value in stack.packages.items() if name not in members}
    override = tuple(name for name in stack.override if name in packages)
    return replace(stack, cuda=(_CPU,), conda=moved, packages=packages, override=override)
