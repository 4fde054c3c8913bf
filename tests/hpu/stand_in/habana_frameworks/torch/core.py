import fake_gaudi

from .utils.internal import is_lazy


def mark_step(device_str="", sync=False):
    if is_lazy():
        fake_gaudi.card.launch()
