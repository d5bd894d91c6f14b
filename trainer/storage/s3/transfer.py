"""Moving one object between memory and S3, in parallel parts when it is large."""

import io
import os
import secrets
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from botocore.exceptions import IncompleteReadError

from trainer.storage.base import MissingObject, StorageError
from trainer.storage.parallel import parallel_map
from trainer.storage.s3.connection import SMALL_BODY, Connection, content_md5
from trainer.storage.s3.failures import Refused

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef, GetObjectOutputTypeDef

T = TypeVar("T")

PART_SIZE = 16 * 2**20
MAX_PARTS = 10_000

_READ_SIZE = 2**19
_THREADS = 8
_REREADS = 3


def split(size: int) -> list[range]:
    """The byte ranges of an object's parts, which grow when there would be too many."""
    step = max(PART_SIZE, -(-size // MAX_PARTS))
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


@dataclass(frozen=True)
class _Version:
    size: int
    etag: str


@dataclass(frozen=True)
class S3Object:
    connection: Connection
    bucket: str
    key: str

    @property
    def url(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def read(self) -> bytes:
        def get(s3: "S3Client") -> bytes:
            with closing(self._get(s3)["Body"]) as body:
                return body.read()

        return self._call("read", get)

    def read_range(self, part: range) -> tuple[bytes, int, str]:
        def get(s3: "S3Client") -> tuple[bytes, int, str]:
            answer = self._get(s3, Range=f"bytes={part.start}-{part.stop - 1}")
            with closing(answer["Body"]) as body:
                total = answer.get("ContentRange", "").partition("/")[2]
                if not total and answer["ContentLength"] > len(part):
                    raise ValueError("the store ignores the range of a read")
                return body.read(), int(total or answer["ContentLength"]), answer.get("ETag", "").strip('"')

        try:
            return self._call("read", get)
        except Refused as error:
            if error.code != "InvalidRange":
                raise
            return b"", 0, ""

    def read_into(self, buffer: memoryview) -> int:
        view = _as_bytes(buffer)
        if len(view) <= PART_SIZE:
            return self._fetch(view).size
        for _ in range(_REREADS):
            try:
                versions = set(parallel_map(lambda part: self._fetch(view, part), split(len(view)), _THREADS))
            except Refused as error:
                if error.code != "InvalidRange":
                    raise
                return self._fetch(view).size  # The object ends before the buffer does.
            if len(versions) == 1:
                return versions.pop().size
        raise StorageError(f"cannot read {self.url}: it keeps being replaced while it is read")

    def write(self, data: bytes | memoryview) -> None:
        view = _as_bytes(memoryview(data))
        if len(view) <= PART_SIZE:
            self._call("write", lambda s3: s3.put_object(**self._address, **_payload(view)))
        else:
            self._write_in_parts(view)

    def create(self, data: bytes) -> bool:
        view = memoryview(data)
        try:
            self._call("write", lambda s3: s3.put_object(**self._address, **_payload(view), IfNoneMatch="*"))
        except Refused as error:
            if error.code != "PreconditionFailed":
                raise
            with suppress(MissingObject):
                return self.read() == data
            return False
        return True

    def delete(self) -> None:
        with suppress(MissingObject):
            self._call("delete", lambda s3: s3.delete_object(**self._address))

    def abort(self, upload: str) -> None:
        try:
            self._call(
                "abort an upload of", lambda s3: s3.abort_multipart_upload(**self._address, UploadId=upload)
            )
        except Refused as error:
            if error.code != "NoSuchUpload":
                raise

    @property
    def _address(self) -> dict[str, Any]:
        return {"Bucket": self.bucket, "Key": self.key}

    def _call(self, action: str, request: "Callable[[S3Client], T]") -> T:
        return self.connection.call(action, self.url, request)

    def _get(self, s3: "S3Client", **options: Any) -> "GetObjectOutputTypeDef":
        answer = s3.get_object(**self._address, **options)
        # SeaweedFS serves a folder as an empty object with an empty tag.
        if answer.get("ETag") == '""' and answer.get("ContentLength") == 0:
            answer["Body"].close()
            raise MissingObject(f"{self.url} does not exist")
        return answer

    def _fetch(self, view: memoryview, part: range | None = None) -> _Version:
        """Fills all of `view` or a part of it, unless the object has another size."""
        target = view[part.start : part.stop] if part else view
        bounds: dict[str, Any] = {"Range": f"bytes={part.start}-{part.stop - 1}"} if part else {}

        def get(s3: "S3Client") -> _Version:
            answer = self._get(s3, **bounds)
            with closing(answer["Body"]) as body:
                length = answer.get("ContentLength")
                total = answer.get("ContentRange", "").partition("/")[2] or length
                if total is None:
                    raise ValueError("the store does not tell the object's size")
                version = _Version(int(total), answer.get("ETag", ""))
                if version.size != len(view):
                    return version
                if length != len(target):
                    raise ValueError("the store ignores the range of a read")
                filled = 0
                while chunk := body.read(_READ_SIZE):
                    target[filled : filled + len(chunk)] = chunk
                    filled += len(chunk)
                if filled != length:
                    raise IncompleteReadError(actual_bytes=filled, expected_bytes=length)
                return version

        return self._call("read", get)

    def _write_in_parts(self, view: memoryview) -> None:
        mark = secrets.token_hex(16)
        upload = self._call(
            "write", lambda s3: s3.create_multipart_upload(**self._address, Metadata={"write": mark})
        )["UploadId"]

        def send(numbered: tuple[int, range]) -> "CompletedPartTypeDef":
            number, part = numbered
            data = view[part.start : part.stop]
            answer = self._call(
                "write",
                lambda s3: s3.upload_part(
                    **self._address, **_payload(data), UploadId=upload, PartNumber=number
                ),
            )
            return {"PartNumber": number, "ETag": answer["ETag"]}

        try:
            self._complete(upload, parallel_map(send, [*enumerate(split(len(view)), 1)], _THREADS), mark)
        except BaseException:
            with suppress(StorageError):
                self.abort(upload)
            raise

    def _complete(self, upload: str, parts: "list[CompletedPartTypeDef]", mark: str) -> None:
        try:
            self._call(
                "write",
                lambda s3: s3.complete_multipart_upload(
                    **self._address, UploadId=upload, MultipartUpload={"Parts": parts}
                ),
            )
        except Refused as error:
            # An attempt whose answer was lost may have completed the upload; the mark tells.
            if error.code != "NoSuchUpload" or self._mark() != mark:
                raise

    def _mark(self) -> str | None:
        with suppress(StorageError):
            metadata = self._call("read", lambda s3: s3.head_object(**self._address))["Metadata"]
            return {name.lower(): value for name, value in metadata.items()}.get("write")
        return None


class _ViewReader(io.IOBase):
    """A file whose reads are slices of a view, so that the socket sends from the caller's memory."""

    def __init__(self, view: memoryview) -> None:
        self._view = view
        self._position = 0

    def read(self, size: int = -1) -> memoryview:
        chunk = self._view[self._position : None if size < 0 else self._position + size]
        self._position += len(chunk)
        return chunk

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: len(self._view)}
        self._position = origins[whence] + offset
        return self._position


def _as_bytes(view: memoryview) -> memoryview:
    return view.cast("B") if view.nbytes else memoryview(b"")


def _payload(view: memoryview) -> dict[str, Any]:
    # A small object is often one that no manifest has a checksum for, and hashing it costs nothing.
    verified = (
        len(view) <= SMALL_BODY or os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION") == "when_supported"
    )
    checksum = {"ContentMD5": content_md5(view)} if verified else {}
    return {"Body": _ViewReader(view), "ContentLength": len(view), **checksum}
