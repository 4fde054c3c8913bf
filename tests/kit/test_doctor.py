import re
import sys
from importlib.metadata import version

LEAKY = """
import os
raise OSError(f"no licence for {os.environ['VENDOR_API_KEY']} at https://ada:hunter2@licences.test/"
              f"?k=abc in {os.path.expanduser('~/chip.ini')}")
"""


def test_the_report_has_versions_and_every_backend(ferrule, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,3")
    status, out, _ = ferrule("doctor")
    assert status == 0
    for line in (
        rf"torch +{re.escape(version('torch'))}",
        rf"ferrule-cpu +{version('ferrule-cpu')}",
        r"static +usable by name",
        r"cpu +usable.*thread",
        r"HIP_VISIBLE_DEVICES +2,3",
    ):
        assert re.search(f"^{line}", out, re.M), line


def test_it_has_the_vendors_libraries_that_no_package_requires(ferrule, monkeypatch, tmp_path):
    for name in ("habana_torch_plugin", "pytorch_triton_rocm", "triton_xpu"):
        (info := tmp_path / f"{name}-1.24.1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.24.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = re.findall(r"^(\S+) +1\.24\.1$", ferrule("doctor")[1], re.M)
    assert found == ["habana-torch-plugin", "pytorch-triton-rocm", "triton-xpu"]


def test_no_secret_gets_in(ferrule, install, monkeypatch, tmp_path):
    variables = {
        "HF_TOKEN": "hf_" + "a" * 30,
        "VENDOR_API_KEY": "sesame-1",
        "VLLM_API_KEY": "sesame-2",
        "FERRULE_API_KEY": "sesame-3",
        "FERRULE_ANYTHING_NEW": "sesame-4",
        "HTTPS_PROXY": "http://ada:sesame-5@proxy.test",
        "HOME": str(tmp_path / "lovelace"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    info = install("leaky", LEAKY)
    with (info / "METADATA").open("a") as file:
        file.write("Requires-Dist: chipkit@https://ada:sesame-6@wheels.test/chipkit.whl\n")
    status, out, error = ferrule("doctor")
    assert status == 0
    assert not re.search("sesame|hunter2|aaaa|lovelace|\\.test", out + error)
    assert re.search(r"^leaky +broken .* for \(hidden\) at \(hidden\) in ~/chip.ini$", out, re.M)
    assert re.search(r"^HF_TOKEN +\(set\)$", out, re.M)
    assert re.search(r"^chipkit +not installed$", out, re.M)


def test_a_broken_torch_is_reported(ferrule, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    status, out, _ = ferrule("doctor")
    assert status == 0
    assert re.search(r"^PyTorch +broken: ModuleNotFoundError", out, re.M)
