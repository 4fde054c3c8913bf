"""Runs the server and two turns of Codex, and prints its events. It needs a namespace to itself."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.scripted import save_scripted_model
from tests.support.server import serve

KEY = "made-up"


def main(codex, folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "there is a way out"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    model, home = Path(folder, "model"), Path(folder, "home")
    model.mkdir()
    home.mkdir()
    flags = ["--served-model-name", "tiny", "--api-key", KEY]
    with serve(save_scripted_model(model, context=2**16), *flags) as server:
        settings = [
            'model="tiny"',
            'model_provider="ferrule"',
            f'model_providers.ferrule={{name="Ferrule",base_url="{server.url}/v1",env_key="KEY"}}',
            *("analytics.enabled=false", "feedback.enabled=false", 'otel.metrics_exporter="none"'),
            *("check_for_update_on_startup=false", "features.plugins=false", "features.apps=false"),
        ]
        command = [shutil.which("node"), codex, "exec", "--json", "--skip-git-repo-check"]
        command += [word for setting in settings for word in ("-c", setting)]
        environment = {"HOME": str(home), "PATH": "/usr/bin:/bin", "KEY": KEY}
        for words in (["Run it."], ["resume", "--last", "Run it."]):
            options = {"env": environment, "cwd": home, "stdin": subprocess.DEVNULL}
            subprocess.run([*command, *words], timeout=200, check=True, **options)
        print(server.log(), file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
