import json
import os
from datetime import datetime

import numpy as np

LEVELS = "_.-=*#"
LOG_NAME = "runs.jsonl"


def sparkline(values):
    low, high = min(values), max(values)
    span = (high - low) or 1.0
    return "".join(LEVELS[round((v - low) / span * (len(LEVELS) - 1))] for v in values)


def mean_absolute_error(predicted, actual):
    return float(np.abs(predicted - actual).mean())


def score_forecasts(forecast, actual, past):
    """Score the median and the interval. The baseline repeats the last observed hour."""
    lower, median, upper = forecast[..., 0], forecast[..., 1], forecast[..., 2]
    mae = mean_absolute_error(median, actual)
    baseline = mean_absolute_error(past[:, -1:], actual)
    return {
        "mae": mae,
        "mape": float(100 * np.abs((median - actual) / actual).mean()),
        "skill": 1 - mae / baseline,
        "coverage": float(((lower <= actual) & (actual <= upper)).mean()),
        "width": float((upper - lower).mean()),
    }


def append_result(folder, opt, scores):
    record = {
        "time": datetime.now().isoformat(timespec="seconds"),
        "options": vars(opt),
        "scores": scores,
    }
    with open(os.path.join(folder, LOG_NAME), "a") as f:
        f.write(json.dumps(record) + "\n")


def read_results(folder):
    path = os.path.join(folder, LOG_NAME)
    if not os.path.exists(path):
        return []
    with open(path) as f:
        return [json.loads(line) for line in f if line.strip()]


def best_per_tag(records):
    best = {}
    for record in sorted(records, key=lambda r: r["scores"]["mae"]):
        best.setdefault(record["options"]["tag"], record)
    return list(best.values())


def print_leaderboard(folder, top=5):
    records = best_per_tag(read_results(folder))[:top]
    if not records:
        print("no results yet")
        return
    columns = list(records[0]["scores"])
    header = f"{'tag':<12}{'cell':<6}" + "".join(f"{name:>10}" for name in columns)
    print(header)
    print("-" * len(header))
    for record in records:
        options = record["options"]
        numbers = "".join(f"{record['scores'][name]:>10.3f}" for name in columns)
        print(f"{options['tag']:<12}{options['cell']:<6}{numbers}")
