"""`python -m trainer.offline ACTION RUN CHECKPOINT OUTPUT`. All but `export` read the settings from stdin."""

import argparse
import json
import sys
from pathlib import Path

from trainer.config import Config
from trainer.errors import ConfigError, FatalError
from trainer.offline.exporting import export
from trainer.offline.predicting import predict
from trainer.offline.restoring import evaluate, export_pretrained
from trainer.run.catalog import Catalog
from trainer.run.journal import finite_or_none
from trainer.storage import StorageError, open_storage
from trainer.streaming import settings as streaming


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("action", choices=("evaluate", "predict", "export", "export-pretrained"))
    parser.add_argument("run")
    parser.add_argument("checkpoint")
    parser.add_argument("output", type=Path)
    parser.add_argument("--part", default="model")
    parser.add_argument("--data", default="val_data")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    try:
        catalog = Catalog(open_storage(arguments.run))
        manifest = catalog.select(arguments.checkpoint)
        if arguments.action == "export":
            if others := export(catalog, manifest, arguments.output, arguments.part):
                print(f"--part exports what else the checkpoint holds: {', '.join(others)}")
            return 0
        config = Config.model_validate_json(sys.stdin.read())
        streaming.use(streaming.Settings(config.streaming, config.s3, arguments.run))
        if arguments.action == "evaluate":
            arguments.output.write_text(json.dumps(finite_or_none(evaluate(config, catalog, manifest))))
        elif arguments.action == "predict":
            predict(config, arguments.run, manifest, arguments.output, arguments.data, arguments.workers)
        else:
            export_pretrained(config, catalog, manifest, arguments.output, arguments.part)
    except (FatalError, StorageError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
