"""What a failed S3 request means: whether to try again, and what to tell the user."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from http.client import HTTPException

from botocore import exceptions as boto
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from trainer.storage.base import StorageError

REQUEST_ERRORS = (
    boto.BotoCoreError,
    boto.ClientError,
    ResponseParserError,
    HTTPError,
    HTTPException,
    OSError,
    RuntimeError,  # Refreshed credentials that have already expired.
    ValueError,  # A malformed endpoint, or malformed output of a credential process.
)
_BUSY_CODES = frozenset(
    {
        "BadDigest",
        "ConditionalRequestConflict",
        "IDPCommunicationError",
        "IncompleteBody",
        "InternalError",
        "OperationAborted",
        "RequestTimeout",
        "ServiceUnavailable",
        "SlowDown",
    }
)

_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_CREDENTIAL_CODES = (
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
)
_REGION_CODES = (
    "AuthorizationHeaderMalformed",
    "IllegalLocationConstraintException",
    "InvalidRegion",
    "PermanentRedirect",
)
_WRONG_ENDPOINT = "does not answer like an S3 store; check s3.endpoint"


class Remedy(Enum):
    NONE = auto()
    WAIT = auto()
    NEW_CREDENTIALS = auto()


@dataclass(frozen=True)
class Failure:
    cause: str
    remedy: Remedy = Remedy.NONE
    code: str = ""


class Refused(StorageError):
    """The store answered with the S3 error `code`."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


def diagnose(error: Exception, endpoint: str) -> Failure:
    match error:
        case boto.ClientError():
            return _diagnose_answer(error, endpoint)
        case boto.ProfileNotFound():
            return Failure(f"the AWS profile {error.kwargs['profile']!r} is not in the AWS config files")
        case boto.NoCredentialsError():
            return Failure(
                "no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "name a profile in s3.profile, or give the machine a role",
                Remedy.NEW_CREDENTIALS,
            )
        case boto.CredentialRetrievalError():
            # Its text is the provider's own output, which may hold a secret.
            provider = error.kwargs["provider"]
            return Failure(f"the source of credentials ({provider}) failed", Remedy.NEW_CREDENTIALS)
        case boto.PartialCredentialsError() | boto.ConfigParseError():
            return Failure(f"the AWS credentials cannot be read: {error}", Remedy.NEW_CREDENTIALS)
        case boto.SSLError():
            return Failure(f"{error}; check s3.endpoint and AWS_CA_BUNDLE", Remedy.WAIT)
        case boto.ConnectionError():
            return Failure(f"cannot connect to {_asked(error, endpoint)}; check s3.endpoint", Remedy.WAIT)
        case boto.ReadTimeoutError() | TimeoutError():
            return Failure(f"{_asked(error, endpoint)} stalled: the request timed out", Remedy.WAIT)
        case boto.IncompleteReadError() | boto.ResponseStreamingError():
            return Failure(f"the answer from {endpoint} was cut short", Remedy.WAIT)
        case boto.ConnectionClosedError() | HTTPError() | HTTPException() | ConnectionError():
            return Failure(f"the connection to {endpoint} was reset or stalled", Remedy.WAIT)
        case boto.HTTPClientError():
            # Its text may quote a header, and so a token.
            return Failure("the request cannot be sent; check the credentials for stray characters")
        case ResponseParserError():
            return Failure(f"{endpoint} {_WRONG_ENDPOINT}", Remedy.WAIT)
    return Failure(str(error))


def conditional_write_remedy(endpoint: str) -> str:
    if re.match(r"https?://[^/]*\.googleapis\.com(:\d+)?(/|$)", endpoint):
        return (
            "Google Cloud Storage has none in its S3 API, so use a directory on a shared file system such as "
            "Filestore (not Cloud Storage FUSE), or another S3 store"
        )
    return "upgrade the store if a newer release has them, or use another store or a directory"


def without_login(text: str) -> str:
    """`text` without the `user:password@` of any URL in it."""
    return re.sub(r"(?<=://)[^\s\"]*@", "", text)


def _asked(error: Exception, endpoint: str) -> str:
    """The server that failed, which may be the one that hands out credentials."""
    url = without_login(getattr(error, "kwargs", {}).get("endpoint_url") or "")
    origin = re.match(r"https?://[^/?]+", url)
    return origin[0] if origin else endpoint


def _diagnose_answer(error: boto.ClientError, endpoint: str) -> Failure:
    details = error.response.get("Error", {})
    code = details.get("Code") or ""
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    # STS and KMS throttle with a 400, each under a code of its own.
    busy = code in _BUSY_CODES or "Throttl" in code or status in _BUSY_STATUSES
    remedy = Remedy.NONE
    if error.operation_name.startswith("AssumeRole"):
        cause, remedy = "the role cannot be assumed", Remedy.WAIT if busy else Remedy.NEW_CREDENTIALS
    elif busy:
        cause, remedy = "the store is busy or failing", Remedy.WAIT
    elif code == "NoSuchBucket":
        cause = "the bucket does not exist; create it, or check its name and s3.endpoint"
    elif code in _CREDENTIAL_CODES:
        cause, remedy = "the store rejects the credentials as wrong or expired", Remedy.NEW_CREDENTIALS
    elif code in _REGION_CODES or status == 301:
        cause = "the bucket is in another region; check s3.region"
    elif code == "RequestTimeTooSkewed":
        cause = "this machine's clock is too far from the store's"
    elif status in (401, 403) or code == "AccessDenied":
        cause = f"access is denied: the credentials lack the right to {error.operation_name}"
        if error.operation_name == "GetObject":
            cause += ", or to ListBucket, without which AWS denies a key that is merely missing"
        remedy = Remedy.NEW_CREDENTIALS
    elif status == 507 or "Quota" in code:
        cause = "the store is full"
    elif code == "NotImplemented" and error.operation_name == "PutObject":
        advice = conditional_write_remedy(endpoint)
        cause = f"the store does not support conditional writes (If-None-Match); {advice}"
    elif not code or code.isdigit():
        cause = f"{endpoint} {_WRONG_ENDPOINT}"
    else:
        cause = "the store refused"
    label = code if code and not code.isdigit() else f"HTTP {status}"
    message = (details.get("Message") or "")[:300]
    return Failure(f"{cause} ({label}: {message})" if message else f"{cause} ({label})", remedy, code)
