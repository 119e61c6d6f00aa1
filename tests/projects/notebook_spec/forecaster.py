import torch
from torch import nn

CELLS = {"gru": nn.GRU, "lstm": nn.LSTM}
CALENDAR_SIZE = 3


class Forecaster(nn.Module):
    """An encoder reads the past, and a decoder walks over the calendar of the coming hours."""

    def __init__(self, cell, hidden, n_quantiles):
        super().__init__()
        self.encoder = CELLS[cell](1 + CALENDAR_SIZE, hidden, batch_first=True)
        self.decoder = CELLS[cell](CALENDAR_SIZE, hidden, batch_first=True)
        self.head = nn.Sequential(
            nn.Linear(hidden, hidden),
            nn.ELU(),
            nn.Linear(hidden, n_quantiles),
        )
        self.init_weights()

    def init_weights(self):
        for rnn in (self.encoder, self.decoder):
            for name, param in rnn.named_parameters():
                if name.startswith("weight_hh"):
                    nn.init.orthogonal_(param)
                elif name.startswith("bias"):
                    nn.init.zeros_(param)

    def forward(self, past, calendar):
        _, state = self.encoder(past)
        steps, _ = self.decoder(calendar, state)
        raw = self.head(steps)

        # Each quantile is the previous one plus a positive gap, so they never cross.
        gaps = nn.functional.softplus(raw[..., 1:])
        change = torch.cat([raw[..., :1], gaps], dim=-1).cumsum(dim=-1)
        return past[:, -1:, :1] + change


def pinball_loss(forecast, target, quantiles):
    q = forecast.new_tensor(quantiles)
    error = target.unsqueeze(-1) - forecast
    return torch.maximum(q * error, (q - 1) * error).mean()
