"""Storage in a bucket of AWS S3 or of a compatible store."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError
from botocore.parsers import ResponseParserError

from trainer.config.model import S3
from trainer.errors import ConfigError
from trainer.storage.base import Entry, Storage
from trainer.storage.keys import checked_key, folder_prefix, is_key
from trainer.storage.s3.connection import Connection, Patience
from trainer.storage.s3.failures import Refused, conditional_write_remedy
from trainer.storage.s3.transfer import S3Object

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import ListMultipartUploadsOutputTypeDef, ListObjectsV2OutputTypeDef

_DELETE_BATCH = 1000


class S3Storage(Storage):
    metered = True

    def __init__(self, connection: Connection, bucket: str, root: str) -> None:
        """`root` is empty or ends in a slash."""
        self._connection = connection
        self._bucket = bucket
        self._root = root
        self.url = self._url(root)

    @classmethod
    def at(cls, location: str, settings: S3) -> "S3Storage":
        """The storage at `bucket/prefix`. The prefix is plain text: `%`, `?` and `#` stand for themselves."""
        bucket, _, prefix = location.rstrip("/").partition("/")
        if not re.fullmatch(r"[A-Za-z0-9._-]+", bucket):
            # Not quoted, since it may be `key:secret@bucket`.
            raise ConfigError(
                "storage must be s3://bucket/prefix, with a bucket of letters, digits, dots and hyphens; "
                "a server's address belongs in s3.endpoint, and credentials in the environment"
            )
        if prefix and not is_key(prefix):
            raise ConfigError(f"the prefix of s3://{location} may have no empty, '.' or '..' part")
        return cls(Connection(settings, Patience.from_environment()), bucket, folder_prefix(prefix))

    def child(self, name: str) -> "S3Storage":
        return S3Storage(self._connection, self._bucket, self._root + folder_prefix(name))

    def impatient(self) -> "S3Storage":
        return S3Storage(self._connection.impatient(), self._bucket, self._root)

    def remedy_for_overwriting(self) -> str:
        return conditional_write_remedy(self._connection.endpoint)

    def read(self, key: str) -> bytes:
        return self._object(key).read()

    def read_into(self, key: str, buffer: memoryview) -> int:
        return self._object(key).read_into(buffer)

    def read_range(self, key: str, part: range) -> tuple[bytes, int, str]:
        """The bytes that the object has there, its size and its ETag."""
        return S3Object(self._connection, self._bucket, self._root + key).read_range(part)

    def objects(self, start: str) -> Sequence[tuple[str, int, str]]:
        """The key, size and ETag of each one whose key starts so."""
        return [
            (item["Key"].removeprefix(self._root), item["Size"], item.get("ETag", "").strip('"'))
            for page in self._pages(self._root + start)
            for item in page.get("Contents", [])
            if not item["Key"].endswith("/")
        ]

    def write(self, key: str, data: bytes | memoryview, *, durable: bool = True) -> None:
        self._object(key).write(data)

    def create(self, key: str, data: bytes, *, durable: bool = True) -> bool:
        return self._object(key).create(data)

    def list(self, prefix: str = "") -> list[Entry]:
        entries = (
            Entry(item["Key"].removeprefix(self._root), item["Size"], item["LastModified"].timestamp())
            for page in self._pages(self._root + folder_prefix(prefix))
            for item in page.get("Contents", [])
        )
        # Consoles and other tools mark a folder with an object whose name ends in a slash.
        return sorted((entry for entry in entries if is_key(entry.key)), key=lambda entry: entry.key)

    def folders(self, prefix: str = "") -> tuple[str, ...]:
        start = self._root + folder_prefix(prefix)
        names = {
            item["Prefix"].removeprefix(start).removesuffix("/")
            for page in self._pages(start, Delimiter="/")
            for item in page.get("CommonPrefixes", [])
        }
        return tuple(sorted(filter(is_key, names)))

    def delete(self, keys: Iterable[str]) -> None:
        objects = [self._object(key) for key in keys]
        batched = []
        for item in objects:
            # A batch is XML, which cannot carry every character.
            if len(objects) > 1 and item.key.isprintable():
                batched.append(item.key)
            else:
                item.delete()
        for start in range(0, len(batched), _DELETE_BATCH):
            batch = batched[start : start + _DELETE_BATCH]
            self._connection.call("delete in", self.url, partial(self._delete_batch, batch))

    def clear_unfinished(self, prefix: str, abandoned: Callable[[str], bool]) -> None:
        start = self._root + folder_prefix(prefix)
        for key, upload in self._uploads_below(start):
            if key.startswith(start) and abandoned(key.removeprefix(self._root)):
                S3Object(self._connection, self._bucket, key).abort(upload)

    def _object(self, key: str) -> S3Object:
        return S3Object(self._connection, self._bucket, self._root + checked_key(key))

    def _url(self, prefix: str) -> str:
        return f"s3://{self._bucket}/{prefix}".removesuffix("/")

    def _pages(self, prefix: str, **options: Any) -> "Iterator[ListObjectsV2OutputTypeDef]":
        def request(s3: "S3Client") -> "ListObjectsV2OutputTypeDef":
            page = s3.list_objects_v2(Bucket=self._bucket, Prefix=prefix, **options)
            # A web page from the wrong server must not pass for an empty or a complete listing.
            if "IsTruncated" not in page or (page["IsTruncated"] and not page.get("NextContinuationToken")):
                raise ResponseParserError
            return page

        while True:
            page = self._connection.call("list", self._url(prefix), request)
            yield page
            if not page["IsTruncated"]:
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _delete_batch(self, keys: Sequence[str], s3: "S3Client") -> None:
        answer = s3.delete_objects(
            Bucket=self._bucket, Delete={"Objects": [{"Key": key} for key in keys], "Quiet": True}
        )
        for error in answer.get("Errors", []):
            if (code := error.get("Code", "")) != "NoSuchKey":
                message = f"{error.get('Key')}: {error.get('Message')}"
                raise ClientError({"Error": {"Code": code, "Message": message}}, "DeleteObject")

    def _uploads_below(self, prefix: str) -> Sequence[tuple[str, str]]:
        """The key and id of each unfinished upload below `prefix`, and possibly of others."""
        pages = [*self._upload_pages(prefix)]
        is_aws = pages[0]["ResponseMetadata"]["HTTPHeaders"].get("server") == "AmazonS3"
        if prefix and not is_aws and not pages[0].get("Uploads"):
            # MinIO finds uploads by their whole key or in the whole bucket, but not by folder.
            # It then names those of other buckets too, which an abort in this bucket cannot reach.
            try:
                pages = [*self._upload_pages("")]
            except Refused as error:
                if error.code != "AccessDenied":
                    raise
        return [(item["Key"], item["UploadId"]) for page in pages for item in page.get("Uploads", [])]

    def _upload_pages(self, prefix: str) -> "Iterator[ListMultipartUploadsOutputTypeDef]":
        markers: dict[str, Any] = {}
        while True:
            page = self._connection.call(
                "list unfinished uploads in",
                self._url(prefix),
                lambda s3: s3.list_multipart_uploads(Bucket=self._bucket, Prefix=prefix, **markers),
            )
            yield page
            following = {
                "KeyMarker": page.get("NextKeyMarker", ""),
                "UploadIdMarker": page.get("NextUploadIdMarker", ""),
            }
            if not page.get("IsTruncated") or following == markers:
                return
            markers.update(following)
