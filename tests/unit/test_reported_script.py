"""Taking the reproducer out of a bug report."""

import ast

import pytest

from repromatrix.tools.init.reported_script import find_script

CODE = "import torch\n\nprint(torch.ones(2))"
REPORTS = {
    "fenced": f"It fails:\n```python\n{CODE}\n```\nThanks.",
    "tildes": f"~~~py\n{CODE}\n~~~",
    "CRLF": f"```\n{CODE}\n```".replace("\n", "\r\n"),
    "on the fence's line": f"```{CODE}```",
    "in a list": "1. Run:\n   ```\n   import torch\n\n   print(torch.ones(2))\n   ```",
    "no fence": f"My code:\n{CODE}\n\nThe error comes at once.",
    "backticks": f"My code:\n`{CODE}`",
    "with its output": f"```\n{CODE}\nTraceback (most recent call last):\n  File 'x'\n```",
    "a prompt": "```\n>>> import torch\n>>>\n>>> print(torch.ones(2))\ntensor([1., 1.])\n```",
    "a here-document": f"```bash\npython - <<'PY'\n{CODE}\nPY\n```",
    "after the versions": f"```\nimport torch\nprint(torch.__version__)\n```\n```\n{CODE}\n```",
    "after a workaround": f"This works:\n```\nimport jax\njax.f()\n```\nNot:\n```\n{CODE}\n```",
    "asked for": f"```\nimport jax\njax.f()\n```\n### Reproduction\n```\n{CODE}\n```",
}


@pytest.mark.parametrize("report", REPORTS.values(), ids=REPORTS)
def test_the_script_is_found(report):
    assert find_script(report).code == CODE


@pytest.mark.parametrize(
    "report",
    [
        'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n    import torch',
        "```\nmodel.fit(data)\n```",
        "```\nimport torch\nfrom .layers import Linear\n```",
        "```\nimport torch\ndef step(x):\nreturn x\n```",
        "```\nimport torch\nx = " + "(" * 5000 + "\n```",
    ],
    ids=["a traceback", "no import", "a library's source", "lost indentation", "too deep"],
)
def test_what_is_no_script(report):
    assert find_script(report) is None


def test_a_command_is_a_script_unless_it_prints_a_version():
    assert (
        find_script("`python3 -c 'import jax; jax.devices()'`").code == "import jax; jax.devices()"
    )
    assert find_script('python -c "import jax; print(jax.__version__)"') is None


def test_a_notebooks_commands_become_comments():
    assert find_script(f"```\n!pip install x\n{CODE}\n```").code == f"# !pip install x\n{CODE}"


def test_what_is_saved_runs_as_what_is_shown():
    script = find_script("```\n# coding: unicode_escape\nimport os  # \\nos.f()\x1b[2K\u202e\n```")
    assert script.code.replace("\n", "").isprintable()
    assert ast.unparse(ast.parse(script.file_text.encode())) == "import os"


def test_an_excerpt_names_what_it_lacks():
    script = find_script("import torch.nn as nn\ndef f(x): return nn.relu(x)\nprint(f(batch))")
    assert script.undefined_names() == ["batch"]
