from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.recipe_files import noise, save
from trainer.recipes.files.cache import cached_folder
from trainer.recipes.files.decoding.images import image_size
from trainer.recipes.files.survey import survey


def test_workers_that_ask_at_once_share_one_whole_result():
    fills = []

    def fill(folder):
        fills.append(folder)
        for number in range(50):
            (folder / str(number)).touch()

    with ThreadPoolExecutor(6) as pool:
        counts = pool.map(lambda _: len(list(cached_folder("shared", fill).iterdir())), range(6))
    assert (list(counts), len(fills)) == ([50] * 6, 1)


def test_interrupted_work_is_never_taken_for_a_result():
    def fail(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_folder("interrupted", fail)
    assert not list(cached_folder("interrupted", lambda folder: None).iterdir())


def test_an_unusable_cache_folder_only_costs_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(save(tmp_path / "a-file.png")))
    assert (cached_folder("homeless", lambda folder: (folder / "x").touch()) / "x").exists()


def test_files_are_inspected_again_only_after_a_change(tmp_path):
    opened = []

    def inspect(path):
        opened.append(path)
        return image_size(path)

    paths = [save(tmp_path / "a.png", noise(3, 4))]
    assert survey(paths, inspect) == survey(paths, inspect) == [[3, 4]]
    assert len(opened) == 1
    save(paths[0], noise(5, 6))
    assert survey(paths, inspect) == [[5, 6]]
