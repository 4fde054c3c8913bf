"""What the server tells whoever runs it: logs, metrics, traces and its reference."""

import re

import jsonschema
import pytest

from ferrule.server.routes import HANDLERS
from tests.support.server import wait_for

pytestmark = pytest.mark.xdist_group("protocols")

CHAT = {"messages": [{"role": "user", "content": "Just talk."}], "max_tokens": 50}


def test_each_error_is_logged_with_its_reason_on_one_line_and_counted(server):
    def errors(route, status):
        found = (x for x in server.samples() if x.name == "ferrule:request_errors_total")
        return sum(x.value for x in found if x.labels == {"route": route, "status": str(status)})

    overflow = {"input": "x" * 5000, "stream": True}
    for path, body, headers, route, status, words in (
        ("/v1/messages", CHAT | {"top_p": 7}, {}, None, 400, "top_p must be a number"),
        ("/v1/responses", overflow, {}, None, 400, "maximum context length"),
        ("/tokenize", {}, {"authorization": None}, None, 401, "API key is wrong"),
        ("/detokenize", {}, {"origin": "https://a.example"}, None, 403, "--allowed-origins"),
        ("/v1/a%0AERROR%20forged", {}, {}, "other", 404, "Not Found"),
    ):
        count, log = errors(route or path, status), server.log()
        server.post(path, body, headers)
        assert errors(route or path, status) == count + 1
        (line,) = (x for x in server.log().removeprefix(log).splitlines() if x[:4] != "INFO")
        assert re.fullmatch(rf"WARNING .* POST /\S+.* got {status}: .*{words}.*", line)


def test_probes_leave_no_line(server):
    server.get("/version")
    wait_for(lambda: "GET /version" in server.log().splitlines()[-1])
    log = server.log()
    assert {server.get(path).status for path in ("/health", "/ping", "/metrics?a=1")} == {200}
    assert "HTTP/1.1" not in server.log().removeprefix(log)


def test_a_request_is_a_span_of_its_callers_trace(server, collector):
    def trace(number, body):
        trace_id, parent = f"{number:032x}", "00f067aa0ba902b7"
        server.post("/v1/messages", body, {"traceparent": f"00-{trace_id}-{parent}-01"})
        (span,) = wait_for(lambda: [x for x in collector.spans if x.trace_id.hex() == trace_id])
        assert (span.name, span.parent_span_id.hex()) == ("llm_request", parent)
        assert b"Just talk" not in span.SerializeToString()
        return span.status.code, {x.key: x.value.ListFields()[0][1] for x in span.attributes}

    for number, stream in ((1, False), (2, True)):
        status, fields = trace(number, CHAT | {"stream": stream})
        assert (status, fields["http.route"]) == (0, "/v1/messages")
        assert fields["gen_ai.usage.completion_tokens"] == 5
        assert 0 < fields["gen_ai.latency.time_to_first_token"] <= fields["gen_ai.latency.e2e"]
    status, fields = trace(3, CHAT | {"top_p": "Just talk."})
    assert (status, fields["error.type"]) == (2, "400")


def test_the_reference_describes_every_route(server):
    document, page = server.get("/openapi.json").json(), server.get("/docs").text
    assert {*HANDLERS, "/v1/responses/{response_id}", "/metrics"} <= document["paths"].keys()
    assert all(path in page for path in document["paths"])
    assert all(x["summary"] for path in document["paths"].values() for x in path.values())
    body = document["paths"]["/v1/messages"]["post"]["requestBody"]["content"]["application/json"]
    validator = jsonschema.Draft202012Validator(document | body["schema"])
    assert validator.is_valid(CHAT)
    assert not validator.is_valid({"messages": []})


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_a_page_loads_only_this_servers_files(server, path):
    reply = server.get(path, {"authorization": None})
    assert reply.headers["content-security-policy"].startswith("default-src 'none';")
    links = re.findall(r'(?:src|href)="([^"]*)"', reply.text)
    assert {server.get(f"/{link.removeprefix('./')}").status for link in links} == {200}
