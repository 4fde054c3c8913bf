"""Lines of a batch file."""

import json

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def line(custom_id, url="/v1/completions", **body):
    body = {"model": "m", "max_tokens": 3, "temperature": 0} | (body or {"prompt": custom_id})
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


def choice(row):
    return row["response"]["body"]["choices"][0]
