"""This machine's AWS settings as variables, for a container, which has none of its AWS files."""

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from trainer.config.model import S3
from trainer.errors import ConfigError


def credential_variables(settings: S3) -> dict[str, str]:
    """The keys that this process uses, wherever it found them."""
    try:
        found = boto3.Session(profile_name=settings.profile).get_credentials()
        keys = found.get_frozen_credentials() if found else None
    except (BotoCoreError, ClientError) as error:
        raise ConfigError(f"Your AWS credentials cannot be read: {error}") from error
    if keys is None:
        return {}
    pairs = {
        "AWS_ACCESS_KEY_ID": keys.access_key,
        "AWS_SECRET_ACCESS_KEY": keys.secret_key,
        "AWS_SESSION_TOKEN": keys.token,
    }
    return {name: value for name, value in pairs.items() if value}


def connection_variables(settings: S3) -> dict[str, str]:
    def endpoint(*, stock: bool) -> str:
        # Unsigned, so that no credentials are looked for.
        config = Config(signature_version=UNSIGNED, ignore_configured_endpoint_urls=stock)  # type: ignore[call-arg]
        return session.client("s3", config=config).meta.endpoint_url

    try:
        session = boto3.Session(profile_name=settings.profile, region_name=settings.region)
        configured, stock = endpoint(stock=False), endpoint(stock=True)
    except (BotoCoreError, ValueError) as error:
        raise ConfigError(f"Your AWS settings cannot be read: {error}") from error
    pairs = {
        "AWS_DEFAULT_REGION": session.region_name,
        "AWS_ENDPOINT_URL": None if configured == stock else configured,
    }
    return {name: value for name, value in pairs.items() if value}
