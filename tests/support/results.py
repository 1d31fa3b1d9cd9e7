"""Made-up documents in the form that `graphpdl bench` saves. They are no measurements."""


def point(tokens=1, plain=120.0, programmatic=100.0, spread=0.5, gpu="Test card"):
    speedup = plain / programmatic
    return {
        "name": "chain $1 $_",
        "dims": {"tokens": tokens, "hidden": 256},
        "replayed": True,
        "gpu": gpu,
        "plain": {"median_us": plain, "spread_us": spread, "ceiling_share": 80 / plain},
        "programmatic": {
            "median_us": programmatic,
            "spread_us": spread,
            "ceiling_share": 80 / programmatic,
        },
        "speedup": speedup,
        "speedup_interval": [speedup - 0.01, speedup + 0.01],
        "weight_bytes": 80e6,
        "ceiling_bytes_per_second": 1e12,
    }
