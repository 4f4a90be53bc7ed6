"""Fixtures for an object store: moto's S3 server on 127.0.0.1, and a new bucket for each test."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

CREDENTIALS = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}


class Bucket:
    def __init__(self, client, log, xent):
        self.client, self.log, self.xent, self.name = client, log, xent, f"b{os.urandom(4).hex()}"
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def upload(self, name):
        for key, data in self.xent.contents(name).items():
            self.client.put_object(Bucket=self.name, Key=f"{name}/{key}", Body=data)

    def answer(self, faults):
        self.log.with_name(f"{self.name}.json").write_text(json.dumps(faults))

    def objects(self, prefix=""):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])
        return [entry["Key"] for entry in listed]

    def contents(self, name):
        bodies = {key: self.client.get_object(Bucket=self.name, Key=key) for key in self.objects(f"{name}/")}
        return {key.removeprefix(f"{name}/"): reply["Body"].read() for key, reply in bodies.items()}

    def requests(self, method, name):
        start = f"{method} /{self.name}/{name}/"
        lines = self.log.read_text().splitlines()
        return [line.removeprefix(start) for line in lines if line.startswith(start)]


def use_only(settings, patch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        patch.delenv(name)
    for name, value in settings.items():
        patch.setenv(name, value)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    boto3, *_ = map(pytest.importorskip, ("boto3", "moto", "s3fs"))
    log = tmp_path_factory.mktemp("s3") / "requests"
    command = [sys.executable, Path(__file__).with_name("s3_server.py"), log]
    settings = {name.upper(): value for name, value in CREDENTIALS.items()}
    settings |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    settings |= {"AWS_CONFIG_FILE": os.devnull, "no_proxy": "127.0.0.1"}
    with pytest.MonkeyPatch.context() as patch:
        use_only(settings, patch)
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    with process:
        try:
            endpoint = f"http://127.0.0.1:{int(process.stdout.readline())}"
            settings |= {"AWS_ENDPOINT_URL": endpoint, "AWS_ENDPOINT_URL_S3": endpoint}
            with pytest.MonkeyPatch.context() as patch:
                use_only(settings, patch)
                client = boto3.client("s3", endpoint_url=endpoint, **CREDENTIALS)
            yield client, log, settings
        finally:
            process.kill()


@pytest.fixture
def s3(s3_server, xent, monkeypatch):
    client, log, settings = s3_server
    use_only(settings, monkeypatch)
    xent.environment |= settings
    xent.preload = ["warm_s3"]
    return Bucket(client, log, xent)
