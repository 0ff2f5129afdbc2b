import pytest

from volery.kernels.cpu import build
from volery.kernels.cpu.tuning import Cpu, this_cpu, tuning_flags


@pytest.mark.parametrize(
    ("cpu", "locality", "block_kib"),
    [
        (Cpu("AuthenticAMD", "", 512 << 10), 0, 224),
        (Cpu("GenuineIntel", "", 1280 << 10), 3, 560),
        (Cpu("", "", 0), 3, 224),
    ],
)
def test_the_prefetch_goes_by_the_vendor_and_the_blocks_by_the_cache(cpu, locality, block_kib):
    flags = f"-DVOLERY_STREAM_LOCALITY={locality} -DVOLERY_BLOCK_BYTES={block_kib << 10}"
    assert set(flags.split()) < set(tuning_flags(cpu))


def test_two_vendors_never_share_a_build(tmp_path, monkeypatch):
    (source := tmp_path / "ops.cpp").touch()
    libraries = set()
    for cpu in (this_cpu()._replace(vendor=name) for name in ("AuthenticAMD", "GenuineIntel")):
        monkeypatch.setattr(build, "this_cpu", lambda cpu=cpu: cpu)
        libraries.add(build.library_path(source))
    assert len(libraries) == 2
