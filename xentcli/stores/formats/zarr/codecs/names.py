"""The codecs that xent knows, by what they do."""

from typing import Any, TypeAlias

from xentcli.errors import BadInputError

# A codec's configuration as numcodecs and Zarr v2 write it.
Codec: TypeAlias = dict[str, Any]

COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma")
CHECKSUMS = ("crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3")
# These work on values, and may change their type.
FILTERS = ("delta", "fixedscaleoffset", "quantize", "bitround", "astype", "packbits", "zfpy", "pcodec")
BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")


class MissingCodecError(Exception):
    """The data may be sound, but nothing here decodes it. The argument is the codec's name."""

    def refusal(self, name: str) -> BadInputError:
        return BadInputError(
            f"{name} needs the codec {self!s:.100}, which is not available here; "
            "save it with zstd or Blosc-lz4"
        )


def require_codec(kind: Any) -> None:
    from numcodecs.registry import codec_registry

    # By name, because numcodecs would also unpickle.
    if kind not in (*COMPRESSORS, *CHECKSUMS, *FILTERS, "shuffle") or kind not in codec_registry:
        raise MissingCodecError(kind)


def name_and_settings(codec: Any) -> tuple[str, dict[str, Any]]:
    """Of a v3 codec, or of any other extension point of v3."""
    return (codec, {}) if isinstance(codec, str) else (codec["name"], codec.get("configuration") or {})
