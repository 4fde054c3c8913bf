"""The `Sampler` part against the rule in `ferrule.backend.sampling`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ferrule.worker.protocol import SamplerSettings as Settings

from .check import Check, make_check, require
from .reference_sampling import Draw, Floats, probabilities
from .sampler_rig import SamplerRig
from .target import Target, open_backend

_GREEDY = Settings(temperature=0)
_PENALTIES = (
    Settings(temperature=0, repetition_penalty=1.73),
    Settings(temperature=0, repetition_penalty=0.61),
    Settings(temperature=0, frequency_penalty=0.37),
    Settings(temperature=0, presence_penalty=0.83),
    Settings(temperature=0.7, frequency_penalty=-0.29, presence_penalty=1.13),
    Settings(top_k=4, repetition_penalty=1.31, frequency_penalty=0.19, presence_penalty=-0.43),
)


def _rig(target: Target, vocab_size: int = 1003) -> SamplerRig:
    return SamplerRig(open_backend(target), vocab_size)


def _contenders(rig: SamplerRig, num_rows: int) -> Floats:
    """A dozen likely tokens a row, on five levels: every cut falls in or beside a tie."""
    logits = rig.logits(num_rows, spread=1.0) - 12
    for row in logits:
        row[rig.random.choice(len(row), 12, replace=False)] = rig.random.integers(-2, 3, 12) / 4
    return rig.exact(logits)


def _likeliest(row: Floats) -> list[int]:
    return np.argsort(-row)[:12].tolist()


def _check_settings(rig: SamplerRig, *settings: Settings) -> None:
    for num_rows in (32, 29, 32, 7, 32, 1):
        draws = [rig.draw(each) for each in itertools.islice(itertools.cycle(settings), num_rows)]
        rig.check(rig.logits(num_rows), draws)
        rig.check(_contenders(rig, num_rows), draws)


def _greedy(target: Target) -> None:
    """At temperature 0 the best token wins, the lowest id among equals, whatever the filters."""
    rig = _rig(target)
    _check_settings(rig, _GREEDY, replace(_GREEDY, top_k=3, top_p=0.1, min_p=0.9))
    logits = rig.logits(3) - 100
    logits[0, 0] = logits[1, -1] = -50
    logits[2] = -3
    rig.check(rig.exact(logits), [rig.draw(_GREEDY)] * 3)


def _noise(target: Target) -> None:
    """A draw is the largest `logit / temperature + gumbel_noise(key0, key1)`, on every chip."""
    temperatures = (1.0, 0.6, 0.0, 1.7, 0.01, 100.0)
    _check_settings(_rig(target), *(Settings(temperature=t) for t in temperatures))


def _top_k(target: Target) -> None:
    """A token stays if fewer than `top_k` beat it, so equal logits stay or go together."""
    _check_settings(_rig(target), *(Settings(temperature=3, top_k=k) for k in (1, 2, 3, 5, 0, 700)))


def _top_p(target: Target) -> None:
    """A token stays if those that beat it hold less than `top_p` of the mass."""
    _check_settings(_rig(target), *(Settings(top_p=p) for p in (0.5, 0.2, 0.8, 1e-30, 1, 0.99)))


def _min_p(target: Target) -> None:
    """A token stays if, after the temperature, it is at least `min_p` as likely as the best."""
    settings = (Settings(temperature=t, min_p=p) for t in (0.5, 2) for p in (0.1, 0.7, 1, 0))
    _check_settings(_rig(target), *settings)


def _filters_together(target: Target) -> None:
    """`top_p` is a share of the mass that `min_p` and `top_k` leave."""
    _check_settings(
        _rig(target),
        Settings(temperature=2, top_k=6, top_p=0.55),
        Settings(temperature=0.8, min_p=0.4, top_p=0.6),
        Settings(temperature=1.5, top_k=20, min_p=0.3, top_p=0.7),
        _GREEDY,
    )


def _penalised(rig: SamplerRig, logits: Floats) -> list[Draw]:
    return [
        rig.draw(
            settings,
            prompt_ids=rig.random.choice(_likeliest(row), 6).tolist(),
            output_ids=rig.random.choice(_likeliest(row), index % 9).tolist(),
        )
        for index, (row, settings) in enumerate(zip(logits, itertools.cycle(_PENALTIES)))
    ]


def _penalties(target: Target) -> None:
    """Repetition counts the prompt too, the others only the output; each draw joins the output."""
    rig = _rig(target)
    for is_graph, shift in ((False, 2), (True, -2), (True, 0)):
        logits = rig.exact(_contenders(rig, 30) + shift)
        draws = _penalised(rig, logits)
        rig.admit(draws)
        for _ in range(5):
            token_ids = rig.sample(logits, draws, is_graph=is_graph)
            draws = [
                replace(draw, output_ids=[*draw.output_ids, token_id])
                for draw, token_id in zip(draws, token_ids, strict=True)
            ]


def _bias(target: Target) -> None:
    """The bias comes before the penalties, `-inf` forbids, and a new bias replaces the old one."""
    rig = _rig(target)
    for other_bias in (0.0, -math.inf, 0.0):
        logits = _contenders(rig, 30)
        draws = []
        for row, draw in zip(logits, _penalised(rig, logits), strict=True):
            first, second, *rest = _likeliest(row)
            bias = {token: float(np.float32(rig.random.normal())) for token in rest[::2]}
            bias |= {first: -math.inf, int(row.argmin()): 15.5, second: 0.0}
            draws.append(replace(draw, bias=bias, other_bias=other_bias))
        rig.check(logits, draws)


def _masks(target: Target) -> None:
    """`set_masks` replaces the rows' biases: a bit for each id, lowest first, set if allowed."""
    rig = _rig(target)
    logits = _contenders(rig, 9)
    rig.admit([rig.draw(_GREEDY, bias=dict.fromkeys(range(0, 1003, 3), 30.0))] * len(logits))
    for share in (0.5, 0.02, 0.98):
        is_allowed = rig.random.random(logits.shape) < share
        is_allowed[range(len(logits)), logits.argmax(axis=1)] = False
        is_allowed[0, :-1], is_allowed[0, -1] = False, True
        masks = np.packbits(is_allowed, axis=1, bitorder="little")
        rig.sampler.set_masks(np.array(rig.rows[: len(logits)], np.int32), masks)
        biases = [dict.fromkeys(np.flatnonzero(row).tolist(), 0.0) for row in is_allowed]
        draws = [rig.draw(_GREEDY, bias=bias, other_bias=-math.inf) for bias in biases]
        rig.sample(logits, draws, is_graph=True)


def _stale_state(target: Target) -> None:
    """Where `has_bias` or `has_penalties` is 0, what the row's last tenant left is ignored."""
    rig = _rig(target)
    logits = _contenders(rig, 16)
    tenants = [replace(d, bias={5: 0.0}, other_bias=-math.inf) for d in _penalised(rig, logits)]
    rig.check(logits, tenants)
    rig.check(logits, [tenants[0], *(rig.draw(Settings(top_k=3)) for _ in range(15))])


def _logprobs(target: Target) -> None:
    """Logprobs and ranks come from the raw logits, before bias, penalties and temperature."""
    rig = _rig(target)
    for logits in (rig.logits(30), _contenders(rig, 30), rig.exact(rig.logits(30, 20) + 500)):
        logits[:, 7] = -math.inf
        draws = [
            replace(draw, num_logprobs=k, bias={3: 4.0})
            for draw, k in zip(_penalised(rig, logits), itertools.cycle((0, 1, -1, 5, 20)))
        ]
        rig.check(logits, draws)


def _targets(target: Target) -> None:
    """A row with a target reports that token, with its logprob and rank, in place of a draw."""
    rig = _rig(target)
    targets = [0, rig.setup.vocab_size - 1, -1, 17, 500, -1, 731]
    rig.rows = [rig.num_rows if token >= 0 else row for row, token in enumerate(targets)]
    draws = [rig.draw(_GREEDY, target=t, num_logprobs=row) for row, t in enumerate(targets)]
    rig.check(rig.logits(len(draws)), draws)


def _unsound_rows(target: Target) -> None:
    """A row with NaN, `+inf` or no finite logit gives `NO_TOKEN`, and spoils no other row."""
    rig = _rig(target)
    for settings in (_GREEDY, Settings(), Settings(top_k=5, top_p=0.9, frequency_penalty=0.3)):
        logits = rig.logits(10)
        logits[1], logits[3] = math.nan, -math.inf
        logits[4, -1] = logits[5, 0] = math.nan
        logits[6, 600] = math.inf
        logits[7, :-1] = -math.inf  # sound: one token is left
        draws = [rig.draw(settings, num_logprobs=1) for _ in logits]
        draws[8] = replace(draws[8], bias={0: -math.inf}, other_bias=-math.inf)
        rig.check(logits, draws)


def _resolve(target: Target) -> None:
    """`resolve` turns `~row` into that row's last draw, 0 after `NO_TOKEN`, and keeps real ids."""
    rig = _rig(target)
    logits, draws = rig.logits(9), [rig.draw(Settings()) for _ in range(9)]
    last = rig.sample(logits, draws, is_graph=True)
    logits[2] = math.nan
    last[:4] = [max(token, 0) for token in rig.sample(logits[3::-1].copy(), draws[:4])]
    asked = [0, *(~row for row in rig.rows[:9]), 1002]
    got, expected = rig.resolve(asked), [0, *last, 1002]
    require(got == expected, f"resolve({asked}) gave {got}, not {expected}")


def _large_vocabulary(target: Target) -> None:
    """Every stage holds for a vocabulary that is odd and wider than 16 bits, to its last token."""
    rig = _rig(target, 70_001)
    logits = rig.logits(9)
    logits[0, -1] = logits[1, [300, 66_000]] = 20
    logits[8, 69_000] = math.nan
    settings = [_GREEDY, _GREEDY, Settings(), Settings(top_k=50), Settings(top_p=0.9)]
    settings += [Settings(top_k=9000, top_p=0.7), Settings(min_p=0.02), _PENALTIES[-1], Settings()]
    for _ in range(2):
        draws = [
            rig.draw(each, num_logprobs=20, output_ids=_likeliest(row)[:3], bias={69_999: 1.0})
            for each, row in zip(settings, logits, strict=True)
        ]
        rig.check(logits, draws)


def _distribution(target: Target) -> None:
    """Over many keys, even consecutive ones, tokens come up as often as their probabilities."""
    rig = _rig(target)
    row, num_calls = _contenders(rig, 1)[0], 64
    logits = np.tile(row, (rig.num_rows, 1))
    for settings in (Settings(temperature=1.8), Settings(temperature=0.5, top_p=0.8)):
        token_ids = []
        for call in range(num_calls):
            draws = [Draw(settings=settings, key=(call, key1)) for key1 in range(rig.num_rows)]
            token_ids += rig.sample(logits, draws, verify=False)
        expected = len(token_ids) * probabilities(row, Draw(settings=settings))
        seen, is_common = np.bincount(token_ids, minlength=len(row)), expected >= 10
        require(not seen[expected == 0].any(), f"a token that {settings} excludes was drawn")
        seen, expected = (np.append(x[is_common], x[~is_common].sum()) for x in (seen, expected))
        chi_square = ((seen - expected) ** 2 / np.maximum(expected, 1)).sum()
        require(
            chi_square < 50,  # by chance, about once in a million times for 12 degrees of freedom
            f"with {settings}, counts of {seen} should be near {expected.round()}",
        )


_CHECKS = {
    "greedy": _greedy,
    "noise": _noise,
    "top-k": _top_k,
    "top-p": _top_p,
    "min-p": _min_p,
    "filters-together": _filters_together,
    "penalties": _penalties,
    "bias": _bias,
    "masks": _masks,
    "stale-state": _stale_state,
    "logprobs": _logprobs,
    "targets": _targets,
    "unsound-rows": _unsound_rows,
    "resolve": _resolve,
    "distribution": _distribution,
}


def checks() -> Iterator[Check]:
    for name, body in _CHECKS.items():
        yield make_check(f"sampler/{name}", "sampler", body)
    yield make_check("sampler/large-vocabulary", "sampler-large", _large_vocabulary)
