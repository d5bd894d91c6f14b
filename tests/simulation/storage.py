"""A store in memory, whose requests take time, fail, and sometimes land although their answer is lost."""

from trainer.storage import Entry, MissingObject, Storage, StorageError


class Bucket:
    def __init__(self, kernel, notice, *, metered):
        self.kernel, self.notice, self.metered = kernel, notice, metered
        self.objects = {}
        self.troubles = []
        """Each a kind (outage, flaky or slow), and the names of the nodes that meet it."""

    def request(self, effect):
        kernel = self.kernel
        kinds = {kind for kind, names in self.troubles if kernel.process.node.name in names}
        flaky = kernel.random.random() if "flaky" in kinds else 1.0
        kernel.sleep(kernel.random.random() * (1.5 if "slow" in kinds else 0.02))
        if "outage" in kinds or flaky < 0.25:
            raise StorageError("the request failed")
        result = effect()
        kernel.sleep(0.001)
        if flaky < 0.5:
            raise StorageError("the answer was lost")
        return result


class SimulatedStorage(Storage):
    def __init__(self, bucket, root=""):
        self._bucket, self._objects, self._root = bucket, bucket.objects, root
        self.url, self.metered = f"simulated://run/{root}".rstrip("/"), bucket.metered

    def child(self, name):
        return SimulatedStorage(self._bucket, f"{self._root}{name}/")

    def read(self, key):
        if (data := self._bucket.request(lambda: self._objects.get(self._root + key))) is None:
            raise MissingObject(key)
        return data

    def read_into(self, key, buffer):
        if len(data := self.read(key)) == len(buffer):
            buffer[:] = data
        return len(data)

    def write(self, key, data, *, durable=True):
        self._bucket.request(lambda: self._put(key, data))

    def create(self, key, data, *, durable=True):
        def put_if_absent():
            if self._root + key not in self._objects:
                self._put(key, data)
            return self._objects.get(self._root + key) == data

        return self._bucket.request(put_if_absent)

    def list(self, prefix=""):
        def entries():
            start = self._root + (prefix and f"{prefix}/")
            keys = sorted(key for key in self._objects if key.startswith(start))
            return [Entry(key.removeprefix(self._root), len(self._objects[key]), 0.0) for key in keys]

        return self._bucket.request(entries)

    def folders(self, prefix=""):
        below = (entry.key.removeprefix(prefix).lstrip("/") for entry in self.list(prefix))
        return tuple(sorted({key.partition("/")[0] for key in below if "/" in key}))

    def delete(self, keys):
        for key in sorted(keys):
            self._bucket.request(lambda key=key: self._remove(key))

    def clear_unfinished(self, prefix, abandoned):
        """A write here lands whole or not at all."""

    def _put(self, key, data):
        self._objects[self._root + key] = bytes(data)
        self._bucket.notice("written", self._root + key)

    def _remove(self, key):
        if self._objects.pop(self._root + key, None) is not None:
            self._bucket.notice("deleted", self._root + key)
