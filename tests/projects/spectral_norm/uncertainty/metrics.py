"""Scores for accuracy, calibration and the detection of outliers."""

import torch
import torch.nn.functional as F


def accuracy(probs, labels):
    return (probs.argmax(dim=1) == labels).float().mean().item()


def negative_log_likelihood(probs, labels):
    return F.nll_loss(probs.clamp(min=1e-12).log(), labels).item()


def brier_score(probs, labels):
    return (probs - F.one_hot(labels, probs.size(1))).square().sum(dim=1).mean().item()


def calibration_error(probs, labels, bins=10):
    """Return the mean gap between confidence and accuracy, over bins of confidence."""
    confidence, predicted = probs.max(dim=1)
    correct = (predicted == labels).float()
    which = (confidence * bins).long().clamp(max=bins - 1)
    error = 0.0
    for index in range(bins):
        members = which == index
        if members.any():
            gap = confidence[members].mean() - correct[members].mean()
            error += (members.float().mean() * gap.abs()).item()
    return error


def entropy(probs):
    return torch.special.entr(probs).sum(dim=1)


def auroc(negatives, positives):
    """Return the chance that a positive scores higher than a negative."""
    differences = positives[:, None] - negatives[None, :]
    return ((differences.sign() + 1) / 2).mean().item()


def summarize(probs, labels, far_probs):
    return {
        "accuracy": accuracy(probs, labels),
        "nll": negative_log_likelihood(probs, labels),
        "brier": brier_score(probs, labels),
        "ece": calibration_error(probs, labels),
        "outlier_auroc": auroc(entropy(probs), entropy(far_probs)),
    }


def format_table(scores):
    width = max(len(name) for name in scores)
    return "\n".join(f"{name:<{width}}  {value:.4f}" for name, value in scores.items())
