"""Imported by the launcher, so that its children need not each parse botocore's description of S3."""

from functools import cache

import s3fs  # noqa: F401
from botocore import loaders

import xentcli.stores.io.folders.remote
import xentcli.stores.publish.remote  # noqa: F401

files = loaders.JSONFileLoader()
files.load_file = cache(files.load_file)
loaders.Loader.FILE_LOADER_CLASS = lambda self: files
loader = loaders.Loader()
for name in ("service-2", "endpoint-rule-set-1"):
    loader.load_service_model("s3", name)
loader.load_data("endpoints")
