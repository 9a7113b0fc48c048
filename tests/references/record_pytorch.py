"""Record what PyTorch does for each row of docs/pytorch.md: `nox -s references`."""

import functools

import numpy as np
import torch
from pytorch_tables import FILE, GRADS, LETTERS, LOSSES, SPOILT, START, STEPS, rows
from torch.optim import lr_scheduler, swa_utils


def bound(module, first):
    """The classes of `module`, each with its first argument given."""
    classes = {name: x for name, x in vars(module).items() if isinstance(x, type)}
    return {name: functools.partial(cls, first) for name, cls in classes.items()}


def start(build=lambda params: torch.optim.SGD(params, LETTERS["lr"])):
    layer = torch.nn.Linear(*START.shape[::-1], bias=False)
    layer.weight.data = torch.tensor(START)
    return layer, build([layer.weight])


def backward(layer, grad, scale=lambda loss: loss):
    scale((layer.weight * torch.tensor(grad)).sum()).backward()


def rates(text):
    _, opt = start()
    names, found = LETTERS | bound(lr_scheduler, opt), []
    if "first" in text:
        names["first"] = lr_scheduler.LinearLR(opt, 0.1, 1.0, LETTERS["k"])
        names["second"] = lr_scheduler.ExponentialLR(opt, LETTERS["gamma"])
    scheduler = eval(text, names)
    for _ in range(STEPS):
        found.append(opt.param_groups[0]["lr"])
        opt.step()
        scheduler.step()
    return found


def trained(text, k=1, divisor=1, clip=None, skipped=(), average=None):
    """The last weights, or their average."""
    layer, opt = start(lambda params: eval(text, LETTERS | bound(torch.optim, params)))
    model = None if average is None else swa_utils.AveragedModel(layer, **average)
    for step, grad in enumerate(GRADS):
        if step not in skipped:
            backward(layer, grad / divisor)
        if (step + 1) % k == 0:
            if clip is not None:
                torch.nn.utils.clip_grad_norm_(layer.parameters(), clip)
            opt.step()
            opt.zero_grad()
        if model is not None:
            model.update_parameters(layer)
    return (layer if model is None else model.module).weight.detach().numpy()


def plateaus():
    _, opt = start()
    scheduler = lr_scheduler.ReduceLROnPlateau(opt, patience=2)
    for loss in LOSSES:
        scheduler.step(loss)
        yield opt.param_groups[0]["lr"] / LETTERS["lr"]


def scales():
    (layer, opt), scaler = start(), torch.amp.GradScaler("cpu", growth_interval=4)
    for step, grad in enumerate(GRADS):
        backward(layer, grad * np.inf if step in SPOILT else grad, scaler.scale)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
        yield scaler.get_scale()


def main():
    ema = dict(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    arrays = {text: rates(text) for text in rows("Schedulers")}
    arrays |= {text: trained(text) for text in rows("Optimizers")}
    arrays |= {
        "summed": trained("SGD(lr)", k=4),
        "divided": trained("SGD(lr)", k=4, divisor=4),
        "clipped": trained("SGD(lr)", clip=1.0),
        "maximized": trained("SGD(lr, m, maximize=True)"),
        "skipped": trained("Adam(lr)", skipped=SPOILT),
        "mean": trained("SGD(lr)", average={}),
        "ema": trained("SGD(lr)", average=ema),
        "plateaus": [*plateaus()],
        "scales": [*scales()],
    }
    np.savez_compressed(FILE, **arrays)


if __name__ == "__main__":
    main()
