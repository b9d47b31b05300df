"""Writes `data/wheels.json`: the scanner's output for the wheels that matrix.yaml predicts from."""

import json
from pathlib import Path

from repromatrix.environments.provider import open_matrix
from repromatrix.environments.request import requests_of
from repromatrix.predict.wheels import fetch
from repromatrix.run.gpu_wheels import gpu_variants, link_to, worth_reading

ROOT = Path(__file__).parent.parent


def scanned() -> dict[str, object]:
    matrix, lock = open_matrix(ROOT / "matrix.yaml")
    variants = gpu_variants(matrix, matrix.plan.cells)
    wheels: dict[str, object] = {}
    for key, request in requests_of(matrix.plan, matrix.folder, variants).items():
        locked = lock.contents.environments[request.key]
        for package, filename in worth_reading(matrix.plan.variants[key], locked):
            if package.files[filename] not in wheels:
                wheel = fetch(link_to(package, filename, locked))
                wheels[package.files[filename]] = wheel.model_dump(
                    mode="json", exclude_defaults=True
                )
    return wheels


if __name__ == "__main__":
    lines = (f"{json.dumps(sha)}: {json.dumps(wheel)}" for sha, wheel in scanned().items())
    (ROOT / "harness/repromatrix/data/wheels.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
