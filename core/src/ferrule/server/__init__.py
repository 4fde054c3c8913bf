"""The server. `service` answers requests, and `app` puts it behind HTTP.

Each protocol has a folder. Its `Handler` turns a body into one of the neutral requests in
`protocol`, and its `Reply` writes the events of `frontend.events` in the protocol's own form.
"""
