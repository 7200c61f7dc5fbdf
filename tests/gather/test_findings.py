from types import SimpleNamespace

from discover.gather import native_probe
from discover.gather.findings import read_findings
from discover.records.recording import ChildRun

MINOR = 76


def test_a_card_with_half_a_capability_keeps_its_place(capfd):
    def attribute(answer, which, device):
        answer._obj.value = 8
        return int((which, device) == (MINOR, 0))

    silent = ("cuDeviceGetName", "cuDeviceGetUuid", "cuDeviceGetPCIBusId", "cuDeviceTotalMem_v2")
    cuda = SimpleNamespace(cuDeviceGetAttribute=attribute, **dict.fromkeys(silent, lambda *_: 1))
    native_probe.emit_driver("CUDA", {}, [native_probe.cuda_card(cuda, n) for n in range(2)])
    _, findings = read_findings(ChildRun("exited", 0, tuple(capfd.readouterr().out.splitlines())))
    assert [card.compute_capability for card in findings.drivers["CUDA"].cards] == [None, (8, 8)]
