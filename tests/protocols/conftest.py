import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.scripted import save_scripted_model
from tests.support.server import serve


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["content-length"]))
        for resource in ExportTraceServiceRequest.FromString(data).resource_spans:
            self.server.spans += (span for scope in resource.scope_spans for span in scope.spans)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def collector():
    """It keeps the spans that the server sends."""
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans = []
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="session")
def server(tmp_path_factory, collector):
    folder = save_scripted_model(tmp_path_factory.mktemp("scripted"))
    flags = ["--served-model-name", "m", "--api-key", "k3y"]
    flags += ["--otlp-traces-endpoint", f"http://127.0.0.1:{collector.server_port}/v1/traces"]
    with serve(folder, *flags, key="k3y", env={"OTEL_BSP_SCHEDULE_DELAY": "50"}) as server:
        yield server


@pytest.fixture(scope="session")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0) as client:
        yield client
