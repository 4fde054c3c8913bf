"""What no linter knows: that the container's command line and its pod agree with the server."""

import json
import re
from pathlib import Path

import yaml

from ferrule.cli import make_parser
from ferrule.cli.serve import checked_args

ROOT = Path(__file__).parents[2]


def test_the_pods_command_line_starts_the_server_that_it_probes(monkeypatch):
    image = (ROOT / "examples/deploy/Containerfile").read_text()
    deployment, *_ = yaml.safe_load_all((ROOT / "examples/deploy/kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], "sesame")
    _, *words = json.loads(re.search("^ENTRYPOINT (.*)", image, re.MULTILINE)[1])

    engine, server = checked_args(make_parser().parse_args(words + container["args"]))
    assert (engine.model, server.host, server.api_key) == ("Qwen/Qwen3-8B", "0.0.0.0", ["sesame"])
    assert server.port == container["ports"][0]["containerPort"]
    assert server.shutdown_timeout < pod["terminationGracePeriodSeconds"]
    copied = [line.split()[1:-1] for line in image.splitlines() if line.startswith("COPY")]
    assert all((ROOT / name).exists() for names in copied for name in names)
