"""Each library's shuffled epoch, in a process of its own with an empty cache. It saves what it measured.

A reader yields each batch's length. Given a `state`, it goes on after the batches that the state has seen.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

from torch.utils.data import DataLoader

BATCH, SHUFFLE_BUFFER = 256, 10_000


class Ours:
    def __init__(self, url, kind, processes):
        import pyarrow.parquet  # noqa: F401 (no library's imports are timed)

        from trainer import Shards, Source
        from trainer.config.model import Streaming, Train
        from trainer.data.loader import Loader
        from trainer.data.plan import DataPlan
        from trainer.data.sources import shape_of
        from trainer.data.streams import Streams
        from trainer.storage import preload
        from trainer.streaming import settings

        preload(url)

        def start(state):
            settings.use(settings.Settings(Streaming(prepared=f"{url}-index")))
            source, train = (
                Source(Shards(f"{url}/*.{kind}"), collate=len),
                Train(duration="1 epoch", batch_size=BATCH),
            )
            streams = {("train", "data"): Streams(source.dataset)}
            plan = DataPlan({"data": shape_of(source, train, streams["train", "data"])}, 0, train.duration)
            sources = {"train": {"data": source}}
            loader = Loader(sources, processes=processes, prefetch=0, pinned=False, streams=streams)
            steps = map(plan.step, range((state or 0) + 1, plan.total_steps + 1))
            return loader.load(plan.micro_batch(step, 0) for step in steps)

        self.start = start

    def state(self, batches):
        return batches


def allow_http(*_):
    """litdata has no setting for that."""
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True


class Litdata:
    def __init__(self, url, kind, processes):
        import litdata
        from litdata.streaming.item_loader import ParquetLoader

        allow_http()

        def start(state):
            dataset = litdata.StreamingDataset(url, item_loader=ParquetLoader(), shuffle=True)
            self.loader = litdata.StreamingDataLoader(
                dataset,
                batch_size=BATCH,
                num_workers=processes,
                collate_fn=len,
                worker_init_fn=allow_http,
                multiprocessing_context="spawn" if processes else None,
            )
            if state:
                self.loader.load_state_dict(state)
            return iter(self.loader)

        self.start = start
        if os.environ.get("PREPARE"):
            litdata.index_parquet_dataset(url)

    def state(self, batches):
        return self.loader.state_dict()


class Datasets:
    def __init__(self, url, kind, processes):
        import datasets

        def start(state):
            builder = "json" if kind == "jsonl" else kind
            whole = datasets.load_dataset(
                builder, data_files=f"{url}/*.{kind}", split="train", streaming=True
            )
            self.dataset = whole.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER)
            if state:
                self.dataset.load_state_dict(state)
            return iter(DataLoader(self.dataset, BATCH, num_workers=processes, collate_fn=len))

        self.start = start

    def state(self, batches):
        return self.dataset.state_dict()


class WebDataset:
    """It keeps no state, so a resume reads its way there."""

    def __init__(self, url, kind, processes):
        import boto3
        import webdataset

        def start(state):
            s3, (bucket, prefix) = boto3.client("s3"), url.removeprefix("s3://").split("/", 1)
            urls = [
                s3.generate_presigned_url("get_object", {"Bucket": bucket, "Key": item["Key"]})
                for item in s3.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/")["Contents"]
            ]
            dataset = webdataset.WebDataset(urls, shardshuffle=len(urls), seed=0).shuffle(SHUFFLE_BUFFER)
            return itertools.islice(
                DataLoader(dataset, BATCH, num_workers=processes, collate_fn=len), state, None
            )

        self.start = start

    def state(self, batches):
        return batches


READERS = {"elastic-launcher": Ours, "litdata": Litdata, "datasets": Datasets, "WebDataset": WebDataset}


def measure(library, url, kind, processes, state=None, most=None, states_at=()):
    reader = READERS[library](url, kind, processes)
    started, first, records, states = time.perf_counter(), None, 0, []
    for number, length in enumerate(itertools.islice(reader.start(state), most), start=1):
        first, records = first or time.perf_counter() - started, records + length
        if number in states_at:
            states.append(json.loads(json.dumps(reader.state(number))))
    return {"seconds": time.perf_counter() - started, "first": first, "records": records, "states": states}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(**json.loads(sys.argv[1]))))
