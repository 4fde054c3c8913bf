from ferrule.backend import StepFunction

FEW = {"backend_options": {"decode_buckets": [4], "token_buckets": [32]}}


def step_function(function, weights=None, state=None):
    return StepFunction(
        function=function, upload_size=2, weights=weights or {}, state=state or {}, describe=str
    )
