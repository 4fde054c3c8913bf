from types import SimpleNamespace

import fake_gaudi


def metric_global(name):
    card = fake_gaudi.card
    stats = {
        "graph_compilation": [("TotalNumber", len(card.recipes))],
        "cpu_fallback": [
            ("TotalNumber", sum(card.fallbacks.values())),
            ("FallbackOps", card.fallbacks),
        ],
    }
    return SimpleNamespace(stats=lambda: stats[name])
