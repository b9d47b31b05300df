"""Runs a repository's workflows with act, which dials out at every start and so gets no network.

Only GitHub's own services are stood in for: artifacts, Pages, and the API's list of jobs. A folder
of bare repositories is the forge, and a folder of wheels is the package index.
"""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import yaml

from repromatrix.disk.files import read_toml
from repromatrix.environments import conda
from support.project import REPOSITORY

FORGE = "https://forge.invalid"
ACTIONS = {
    "upload-artifact": 'cp -rT "$path" "$SERVICE/.$name"; mv "$SERVICE"/{.,}"$name"',
    "download-artifact": 'for a in "$SERVICE"/$pattern; do cp -rT "$a" "$path"; done',
    "upload-pages-artifact": 'cp -rT "$path" "$SERVICE/$name"',
    "deploy-pages": 'cp -rT "$SERVICE/$artifact_name" "$SERVICE/site"',
}
PROGRAMS = {
    # A job has ended once its results are uploaded, and is queued for ever if it has no runner.
    "gh": """
        [ "$1" = api ] || exit 0
        for target in $(jq -r '.[].name' <<< "$TARGETS"); do
          status=in_progress
          [ -e "$SERVICE/results-$target" ] && status=completed
          [ "$target" = "$MISSING" ] && status=queued
          echo "{\\"name\\": \\"measure $target\\", \\"status\\": \\"$status\\"}"
        done | jq -s '{jobs: ([{name: "publish", status: "in_progress"}] + .)}' |
          jq -r "${@: -1}"
    """,
    # A minute lasts until no job is running.
    "sleep": """
        for _ in {1..1200}; do
          gh api '.jobs[1:][].status' | grep -q in_progress || break
          /bin/sleep 1
        done
    """,
}


class GitHub:
    def __init__(self, folder):
        self.folder, self.runs = folder, 0
        conda.install(conda.solve(["act"], None), folder / "act")
        project = read_toml(REPOSITORY / "pyproject.toml")
        wanted = project["project"]["dependencies"] + project["build-system"]["requires"]
        subprocess.run([sys.executable, "-m", "venv", folder / "pip"], check=True)
        self.pip = folder / "pip" / "bin" / "pip"
        subprocess.run([self.pip, "download", "-q", "-d", folder / "index", *wanted], check=True)

        (folder / "gitconfig").write_text(f'[url "file://{folder}/forge/"]\ninsteadOf = {FORGE}/\n')
        (folder / "bin").mkdir()
        for name, script in PROGRAMS.items():
            (folder / "bin" / name).write_text(f"#!/bin/bash{script}")
            (folder / "bin" / name).chmod(0o755)
        for name, script in ACTIONS.items():
            inputs = re.findall(r"\$([a-z_]{2,})", script)
            env = {key: f"${{{{ inputs.{key} }}}}" for key in inputs}
            action = {
                "inputs": {key: {} for key in inputs},
                "runs": {
                    "using": "composite",
                    "steps": [{"shell": "bash", "env": env, "run": script}],
                },
            }
            (folder / name).mkdir()
            (folder / name / "action.yml").write_text(yaml.dump(action))
        self.env = {
            "GIT_CONFIG_GLOBAL": str(folder / "gitconfig"),
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(folder / "index"),
            "PIP_COMPILE": "0",
        }

    def git(self, folder, *arguments):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        command = ["git", "-C", folder, *author, *arguments]
        return subprocess.check_output(command, env=os.environ | self.env, text=True)

    def push(self, folder, name):
        """Commit all of the folder to the repository of that name."""
        if not (folder / ".git").exists():
            self.git(self.folder, "init", "-q", "--bare", "-b", "main", f"forge/{name}")
            self.git(folder, "init", "-q", "-b", "main")
            self.git(folder, "remote", "add", "origin", f"{FORGE}/{name}")
        self.git(folder, "add", "--all")
        self.git(folder, "commit", "-qm", "all")
        self.git(folder, "push", "-q", "origin", "main")

    def run(self, unshare, name, event, host, runners=None, missing=""):
        """Run the event's workflow in a new clone, with a new home and so an empty cache.

        `runners` has the labels of each target whose job starts, and `missing` is one that waits.
        """
        self.runs += 1
        service = self.folder / f"run-{self.runs}"
        self.git(self.folder, "clone", "-q", f"{FORGE}/{name}", service / "clone")
        command = [self.folder / "act/bin/act", event, "--json", "--no-cache-server"]
        command += ["--concurrent-jobs=8", "--container-daemon-socket=-"]
        command += [f"--env=GITHUB_RUN_ID={self.runs}", f"--env=GITHUB_REPOSITORY={name}"]
        command.append(f"--env=GITHUB_SERVER_URL={FORGE}")
        command += ["-P", "ubuntu-24.04=-self-hosted", "-P", "self-hosted=-self-hosted"]
        for target, labels in (runners or {}).items():
            command.append(f"--matrix=target:map[name:{target} runner:[{labels}]]")
        for workflow in (service / "clone/.github/workflows").iterdir():
            for pin, action in re.findall(r"uses: (actions/([\w-]+)@\w+)", workflow.read_text()):
                if action in ACTIONS:
                    command.append(f"--local-repository={pin}={self.folder / action}")
        env = os.environ | {"REPROMATRIX_CACHE": None, "XDG_CACHE_HOME": None} | self.env | host
        env |= {"HOME": str(service / "home"), "SERVICE": str(service), "MISSING": missing}
        env["PATH"] = f"{self.folder / 'bin'}:{env['PATH']}"
        done = subprocess.run(
            [*unshare, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-", *command],
            cwd=service / "clone",
            env={key: value for key, value in env.items() if value is not None},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        jobs, summary = {}, ""
        for line in done.stdout.splitlines():
            entry = json.loads(line) if line.startswith("{") else {"msg": line}
            print(entry.get("job", ""), entry["msg"].rstrip())
            if "jobResult" in entry:
                jobs[entry["job"].split("/")[1].strip()] = entry["jobResult"]
            if entry.get("command") == "summary":
                summary += entry["content"]
        return SimpleNamespace(jobs=jobs, summary=summary, site=service / "site")
