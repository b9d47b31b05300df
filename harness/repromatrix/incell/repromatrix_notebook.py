"""Runs a notebook's code cells in order, in this Python, and stops at the first that fails."""

import ast
import functools
import inspect
import json
import linecache
import os
import re
import shlex
import sys
import types
from typing import Any, Dict, List, Tuple

# These only set up a display or an editor, and there is none.
_DISPLAY_MAGIC = re.compile(
    r"(?m)^%(matplotlib|(re)?load_ext autoreload|autoreload|config (Inline|\w*Completer))\w*\b.*"
)
# The stack alone says what is installed, or the table would name the wrong versions.
_INSTALL = r"""
    (?:sudo\ +|\w+=\S*\ +)*
    (?:(?P<pip>(?:\S+\ -m\ |uv\ |[^\s!%]*/)?pip[\d.]*)\ +(?:-\S+\ +)*(?P<verb>(?:un)?install)
      |(?:conda|mamba|micromamba)\ +(?:install|uninstall|remove|update|env\ update))\b
    # Its arguments end where the shell's next command starts.
    (?P<arguments>(?:"[^"\n]*"|'[^'\n]*'|\{[^}\n]*\}|\$\([^)\n]*\)|\\\n|>&|&>|\ \#.*|[^;&|)\n])*)
"""
_INSTALL_LINE = re.compile(rf"(?mx)^(?P<indent>[ \t]*)[%!]\ *{_INSTALL}$")
# Quoted text and here-documents are matched too, so that nothing in them is taken for a command.
_TEXT = r"""  "[^"\n]*" | '[^'\n]*' | <<-?\ *["']?(?P<end>\w+)(?s:.*?)^\s*(?P=end)$  """
_INSTALL_COMMAND = re.compile(
    rf"(?mx){_TEXT}|"
    rf"(?P<before>(?:^|[;&|(]|\b(?:then|else|do)\ )[ \t]*[%!]?\ *)(?P<command>{_INSTALL})"
)
_MAGIC = re.compile(r"(?m)^\s*(\w+ *= *)?[%!]")


def main(path: str) -> None:
    with open(path, "rb") as file:
        notebook = json.load(file)
    language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
    cells = []
    for number, cell in enumerate(notebook.get("cells", ()), start=1):
        source = "".join(cell["source"]) if cell["cell_type"] == "code" else ""
        if source.strip():
            cells.append((number, source, cell.get("metadata", {}).get("tags", ())))
    if not cells or not language.lower().startswith("python"):
        sys.exit(f"Error: {path} has no cell of Python code. Save it in notebook format 4.")
    os.chdir(os.path.dirname(os.path.abspath(path)))  # as Jupyter does
    sys.path[0], sys.argv[:] = os.getcwd(), sys.argv[1:]
    os.environ.setdefault("MPLBACKEND", "Agg")
    _run_cells(os.path.basename(path), cells)


def _run_cells(notebook: str, cells: List[Tuple[int, str, Any]]) -> None:
    caught: List[Any] = []
    ipython = _start_ipython(caught)
    shell = Shell(ipython) if ipython else None
    namespace = ipython.user_ns if ipython else _plain_namespace()
    for index, (number, source, tags) in enumerate(cells):
        name = f"{notebook}, cell {number}"
        if "skip-execution" in tags:
            print(f"repromatrix: skipped cell {number}, as its tag asks", file=sys.stderr)
            continue
        source, skipped = without_setup(source)
        for line in skipped:
            _say_skipped(line)
        if shell:
            shell.is_status_read = any("_exit_code" in cell[1] for cell in cells[index : index + 2])
        try:
            _run(ipython.transform_cell(source) if ipython else source, name, namespace)
            if caught:  # raised from a line of the cell, so that the traceback names it
                exec(compile("raise error", name, "exec"), {"error": caught[0] or RuntimeError()})
        except SystemExit as ending:
            if ending.code or number == cells[-1][0]:
                raise
            raise RuntimeError(f"{name} exited before the notebook's end") from None
        except Exception as error:
            if "raises-exception" in tags:
                caught.clear()
            elif shell and isinstance(error, shell.lines.ShellError):
                error.report(f"cell {number}")
                sys.exit(f"repromatrix: in cell {number}, {error}")
            else:
                raise


def _run(source: str, name: str, namespace: Dict[str, Any]) -> None:
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    flags = getattr(ast, "PyCF_ALLOW_TOP_LEVEL_AWAIT", 0)
    try:
        tree: Any = compile(source, name, "exec", flags | ast.PyCF_ONLY_AST)
    except SyntaxError:
        if _MAGIC.search(source):
            sys.exit(f"Error: {name} has a % or ! command. Add ipython to the stack's packages.")
        raise
    # Jupyter shows the value of a cell's last expression, and that is often its result.
    parts = [(tree, "exec")]
    if tree.body and isinstance(tree.body[-1], ast.Expr) and not source.rstrip().endswith(";"):
        parts.append((ast.Expression(tree.body.pop().value), "eval"))
    for part, mode in parts:
        code = compile(part, name, mode, flags)
        value = eval(code, namespace)
        if code.co_flags & inspect.CO_COROUTINE:
            value = _event_loop().run_until_complete(value)
        if value is not None:
            print(repr(value))


def _start_ipython(caught: List[Any]) -> Any:
    """`%run` and `%%capture` show an error and go on. Such errors are added to `caught` instead."""
    try:
        shells = __import__("IPython.core.interactiveshell", fromlist=["*"])
    except ImportError:
        return None
    ipython = shells.InteractiveShell.instance()
    ipython.showtraceback = lambda *_, **__: caught.append(sys.exc_info()[1])
    ipython.showsyntaxerror = ipython.showtraceback
    ipython.ask_exit = sys.exit
    return ipython


def _plain_namespace() -> Dict[str, Any]:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module)["display"] = print
    return vars(module)


@functools.lru_cache(maxsize=None)
def _event_loop() -> Any:
    """All cells share one, so that a task can outlive the cell that made it."""
    return __import__("asyncio").new_event_loop()


class Shell:
    """Stands in for IPython's ways to run shell code, which go on after a failure."""

    def __init__(self, ipython: Any) -> None:
        self._ipython = ipython
        self.lines = __import__("repromatrix_hooks").load("shell_lines")
        self.is_status_read = False  # the notebook is going to look at `_exit_code`
        ipython.system, ipython.getoutput = self.system, self.getoutput
        for name in ("bash", "sh"):
            script = functools.partial(self.script, ipython.find_cell_magic(name))
            ipython.magics_manager.magics["cell"][name] = script

    def system(self, command: str) -> None:
        self._run(self._ipython.var_expand(command, depth=1), [])

    def getoutput(self, command: str, split: bool = True, depth: int = 0) -> Any:
        output = self._run(self._ipython.var_expand(command, depth=depth + 1), [], is_captured=True)
        text = sys.modules["IPython.utils.text"]
        return text.SList(output.splitlines()) if split else text.LSString(output)

    def script(self, real_magic: Any, options: str, code: str) -> None:
        words = shlex.split(options)
        if words[:1] in ([], ["-s"]):
            self._run(code, words[1:])
        else:  # such as --out or --no-raise-error
            real_magic(options, _without_installs(code))

    def _run(self, code: str, arguments: List[str], is_captured: bool = False) -> str:
        line = self.lines.ShellLine(_without_installs(code), arguments, is_captured)
        self._ipython.user_ns["_exit_code"] = line.status
        error = None if self.is_status_read else line.error()
        if error:
            if is_captured:
                sys.stderr.write(line.output)
            raise error
        return str(line.output)


def without_setup(source: str) -> Tuple[str, List[str]]:
    """Return a cell without the lines that only set up a display or install, and those lines."""
    skipped: List[str] = []
    if source.lstrip().startswith(("%%writefile", "%%file")):
        return source, skipped

    def skip(line: Any) -> str:
        skipped.append(line.group().strip())
        return f"{line.groupdict().get('indent', '')}pass"

    return _DISPLAY_MAGIC.sub(skip, _INSTALL_LINE.sub(skip, source)), skipped


def pip_arguments(source: str) -> List[str]:
    """List what follows each `pip install`."""
    commands = _INSTALL_COMMAND.finditer(source)
    return [command["arguments"] for command in commands if command["verb"] == "install"]


def _say_skipped(line: str) -> None:
    is_display = _DISPLAY_MAGIC.match(line)
    why = "there is no display" if is_display else "the stack sets the packages"
    print(f"repromatrix: skipped `{' '.join(line.split())}`, since {why}", file=sys.stderr)


def _without_installs(code: str) -> str:
    def skip(found: Any) -> Any:
        if not found["command"]:
            return found[0]
        _say_skipped(found["command"])
        return f"{found['before']}true "

    return _INSTALL_COMMAND.sub(skip, code)


if __name__ == "__main__":
    ours = sys.modules[__name__]  # kept alive, since the notebook becomes __main__
    main(sys.argv[1])
