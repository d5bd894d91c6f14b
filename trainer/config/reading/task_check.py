"""Checks a task's file, class and arguments by parsing the code, never by running it.

A false alarm would block a good run, so whatever only running could tell passes in silence.
"""

import ast
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from trainer.config.problems import Problem, suggest
from trainer.config.tasks import RECIPES, split_task

_TASK_BASES = {"trainer.Task", "trainer.task.Task"}
_KEEP_THE_SIGNATURE = {"trainer.recipes.arguments.checked"}
_LARGEST_SOURCE = 2**21
_REBINDING_CALLS = {"globals", "locals", "vars", "exec", "setattr"}


def check_task(task: str, arguments: Collection[str] | None) -> Iterator[Problem]:
    """`task` has an absolute path, if any. `arguments` are the keys of `args`, or None if unknown."""
    home, name = split_task(task)
    if task in RECIPES:
        file = Path(__file__).parents[3].joinpath(*home.split(".")).with_suffix(".py")
        if not file.is_file():  # A package, or an installation without sources.
            return
    elif home.endswith(".py"):
        file = Path(home)
    else:
        return
    try:
        module = _parse(file)
    except ValueError as error:
        yield Problem(("task",), str(error))
        return
    if module is None or _rebinds_names(module):
        return
    outermost = name.partition(".")[0]
    if not _bindings(module, outermost) and not _bindings(module, "__getattr__"):
        classes = [node.name for node in module.body if isinstance(node, ast.ClassDef)]
        otherwise = f"it defines {', '.join(classes)}" if classes else "define a subclass of trainer.Task"
        yield Problem(("task",), f"{file} has no class {name!r}; {suggest(name, classes, otherwise)}")
    elif arguments is not None and (signature := _signature(module, name)):
        yield from _check_arguments(name, signature, arguments)


def missing_file(file: Path) -> str:
    """Says that the file is not there, and what may have been meant."""
    try:
        neighbours = [other.name for other in file.parent.iterdir() if other.suffix == file.suffix]
    except (OSError, ValueError):
        neighbours = []
    advice = suggest(file.name, neighbours, "check the path, which is relative to the spec's folder")
    return f"there is no file {file}; {advice}"


def _parse(file: Path) -> ast.Module | None:
    try:
        if not file.is_file():
            raise ValueError(missing_file(file))
        if file.stat().st_size > _LARGEST_SOURCE:
            return None
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(file.read_bytes())
            compile(module, file, "exec", dont_inherit=True)  # Finds what parses, such as a stray `return`.
        return module
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}; check its path and permissions") from None
    except SyntaxError as error:
        advice = "fix the code" if error.lineno else "save it as UTF-8 text"
        raise ValueError(f"{file}:{error.lineno or 1} has a syntax error: {error.msg}; {advice}") from None
    except (RecursionError, MemoryError):
        return None


def _rebinds_names(module: ast.Module) -> bool:
    """Whether names may come from somewhere other than a definition, an assignment or a plain import."""
    in_functions = {
        inner for node in ast.walk(module) if isinstance(node, ast.FunctionDef) for inner in ast.walk(node)
    }
    for node in ast.walk(module):
        match node:
            case ast.alias(name="*") | ast.Name(id="globals"):
                return True
            case ast.Name(id=name) if name in _REBINDING_CALLS and node not in in_functions:
                return True
            case ast.Attribute(attr="__init__", ctx=ast.Store()):
                return True
    return False


def _bindings(scope: ast.Module | ast.ClassDef, name: str) -> list[ast.AST]:
    """Everything in the scope, at any depth, that may give `name` a meaning."""
    found: list[ast.AST] = []
    for node in ast.walk(scope):
        match node:
            case (
                ast.ClassDef(name=bound) | ast.FunctionDef(name=bound) | ast.Name(id=bound, ctx=ast.Store())
            ) if bound == name:
                found.append(node)
            case ast.alias() if (node.asname or node.name.partition(".")[0]) == name:
                found.append(node)
    return found


def _signature(module: ast.Module, name: str, before_line: float = float("inf")) -> ast.arguments | None:
    """The parameters of the class's `__init__`, if this file alone decides them."""
    match _bindings(module, name):
        case [ast.ClassDef(decorator_list=[], keywords=[]) as definition] if definition.lineno < before_line:
            pass
        case _:
            return None
    if _bindings(definition, "__new__"):
        return None
    match _bindings(definition, "__init__"), definition.bases:
        case [ast.FunctionDef() as init], _ if init in definition.body:
            decorators = {_imported_as(module, decorator) for decorator in init.decorator_list}
            return init.args if decorators <= _KEEP_THE_SIGNATURE else None
        case [], [base] if _imported_as(module, base) in _TASK_BASES:
            return ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        case [], [ast.Name(id=parent)]:
            return _signature(module, parent, definition.lineno)
    return None


def _imported_as(module: ast.Module, reference: ast.expr) -> str | None:
    """The full name of a base class or decorator that is imported at the top of the file."""
    first, dot, rest = ast.unparse(reference).partition(".")
    bindings = _bindings(module, first)
    for statement in module.body if len(bindings) == 1 else ():
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in (alias for alias in statement.names if alias in bindings):
                if isinstance(statement, ast.Import):
                    return f"{alias.name if alias.asname else first}{dot}{rest}"
                return f"{'.' * statement.level}{statement.module}.{alias.name}{dot}{rest}"
    return None


def _check_arguments(name: str, signature: ast.arguments, given: Collection[str]) -> Iterator[Problem]:
    positional = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
    keyword_only = dict(zip((p.arg for p in signature.kwonlyargs), signature.kw_defaults, strict=True))
    accepted = [*positional[max(1, len(signature.posonlyargs)) :], *keyword_only]
    required = positional[1 : len(positional) - len(signature.defaults)]
    required += [parameter for parameter, default in keyword_only.items() if default is None]
    for key in given:
        if key not in accepted and signature.kwarg is None:
            otherwise = f"it takes {', '.join(accepted)}" if accepted else "it takes none, so remove it"
            yield Problem(("args", key), f"{name} has no such argument; {suggest(key, accepted, otherwise)}")
    for parameter in required:
        if parameter not in accepted:
            yield Problem(("task",), f"{name} takes {parameter!r} only by position; allow it as a keyword")
        elif parameter not in given:
            yield Problem(("args", parameter), f"is missing, and {name} needs it; add it under `args`")
