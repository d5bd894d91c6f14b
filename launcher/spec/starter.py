"""The files that `launcher init` writes."""

import os
from pathlib import Path

from trainer.errors import ConfigError

_HERE = Path(__file__).parent


def write_starter(folder: Path) -> list[Path]:
    """Writes a task, its spec and the schema that editors check it with. On an error, writes nothing."""
    sources = {folder / name: _HERE / f"starter_files/{name}.template" for name in ("task.py", "spec.yaml")}
    if taken := [str(path) for path in sources if os.path.lexists(path)]:
        raise ConfigError(f"will not overwrite {' and '.join(taken)}; choose another folder")
    if not os.path.lexists(schema := folder / "spec.schema.json"):
        sources[schema] = _HERE.parent / schema.name
    written: list[Path] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, source in sources.items():
            with path.open("xb") as file:
                written.append(path)
                file.write(source.read_bytes())
    except OSError as error:
        for path in written:
            path.unlink()
        raise ConfigError(f"cannot write to {folder}: {error.strerror}; choose another folder") from None
    return written
