import pytest

from xentcli.backends.cpu import CpuBackend
from xentcli.errors import XentError


@pytest.fixture(scope="session", params=["avx512", "avx2", "baseline"])
def core(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XENT_CPU_PATH", request.param)
        try:
            return CpuBackend()
        except XentError as error:
            pytest.skip(str(error))
