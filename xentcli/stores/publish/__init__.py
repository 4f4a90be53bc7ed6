"""How a finished output takes its place in one step."""

from xentcli.stores.paths import is_url
from xentcli.stores.protocol import Output
from xentcli.stores.publish.staging import Staging


def open_staging(path: str, output: Output, in_place: bool = False) -> Staging:
    if is_url(path):
        from xentcli.stores.publish.remote import RemoteStaging

        return RemoteStaging(path, output)
    from xentcli.stores.publish.local import LocalStaging

    return LocalStaging(path, output, in_place)
