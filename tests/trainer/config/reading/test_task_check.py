import pytest

from tests.support.spec_files import SMALLEST, refusal, spec_file
from trainer.config.reading.reader import read_config
from trainer.config.tasks import RECIPES

SPEC = SMALLEST.replace("tasks:", "task.py:") + "args: {widht: 1}"
STRICT = "class Demo:\n  def __init__(self, *, width=1): pass\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef f(:\n", "spec.yaml:2: task: task.py:2 has a syntax error"),
        ("return 1", "task.py:1 has a syntax error"),
        ("class Demos: pass", "task.py has no class 'Demo'; did you mean 'Demos'?"),
        (STRICT, "spec.yaml:6: args.widht: Demo has no such argument; did you mean 'width'?"),
        (STRICT.replace("Demo", "Base") + "class Demo(Base): pass", "did you mean 'width'?"),
        (
            "from trainer.recipes.arguments import checked\n" + STRICT.replace("def", "@checked\n  def"),
            "'width'",
        ),
        ("class Demo(Any):\n  def __init__(self, root, **more): pass", "args.root: is missing"),
        ("class Demo:\n  def __init__(self, widht, /): pass", "only by position"),
        ("from trainer import Task\nclass Demo(Task): pass", "it takes none"),
        ("import trainer as t\nclass Demo(t.Task): pass", "it takes none"),
    ],
)
def test_a_task_that_cannot_be_built_is_refused(tmp_path, source, message):
    (tmp_path / "task.py").write_text(source)
    assert message in refusal(tmp_path, SPEC)


@pytest.mark.parametrize(
    "source",
    [
        "raise SystemExit('never run')\nclass Demo:\n  def __init__(self, widht): pass",
        "class Demo:\n  def __init__(self, **options): pass",
        "from other import Task\nclass Demo(Task): pass",
        "from other import Demo",
        "from other import *",
        "Demo = make()",
        "globals()['Demo'] = make()",
        "def __getattr__(name): pass",
        "class Demo(Demo): pass",
        "@dataclass\n" + STRICT,
        STRICT + "Demo = wrap(Demo)",
        STRICT + "Demo.__init__ = other",
        STRICT.replace("  def", "  @wrapped\n  def"),
        STRICT.replace("Demo", "Demo(metaclass=Meta)"),
    ],
)
def test_what_only_running_could_tell_passes(tmp_path, source):
    (tmp_path / "task.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    assert read_config(spec_file(tmp_path, SPEC)).args == {"widht": 1}


@pytest.mark.parametrize(
    ("task", "advice"),
    [
        ("tsak.py:Demo", "did you mean 'task.py'?"),
        ("task.py", "names no class"),
        ("segmentaton", "did you mean 'segmentation'?"),
        ("my/task:Demo", "needs a .py file or a module"),
    ],
)
def test_a_mistyped_task_gets_a_suggestion(tmp_path, task, advice):
    (tmp_path / "task.py").touch()
    assert advice in refusal(tmp_path, overrides=[f"task={task}"])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipes_arguments_are_checked_too(tmp_path, recipe):
    assert "has no such argument" in refusal(tmp_path, overrides=[f"task={recipe}", "args.nonsense=1"])
