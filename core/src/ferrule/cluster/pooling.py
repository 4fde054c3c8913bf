"""What a pooling model's engine cannot do, and loading its worker in this process."""

from ferrule.api.engine_args import EngineArgs
from ferrule.api.speculation import NO_DRAFTS
from ferrule.text.checks import InputError
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.texts import PoolingExecutor

from .loading import import_worker

_NOT_FOR_POOLING = {
    "tensor_parallel_size": (1,),
    "pipeline_parallel_size": (1,),
    "speculative_config": (None, NO_DRAFTS),
    "enable_lora": (False,),
    "kv_offloading_size": (None, 0),
    "kv_cache_dtype": ("auto",),
    "disable_sliding_window": (False,),
    "enable_sleep_mode": (False,),
    "worker_extension_cls": ("",),
}


def check_pooling_args(args: EngineArgs) -> None:
    for name, neutral in _NOT_FOR_POOLING.items():
        if (value := getattr(args, name)) not in neutral:
            raise InputError(
                f"{args.model!r} is a pooling model, which cannot run with {name}={value!r}; "
                "leave it out. For several devices there is data_parallel_size",
                name,
            )


def load_pooling_worker(config: WorkerConfig) -> PoolingExecutor:
    import_worker(config)  # and torch with it, in the way that is quickest
    from ferrule.worker.pooling import PoolingWorker

    return PoolingWorker(config)
