"""Small torch programs, each with one change to find. This file runs inside a traced cell.

Each program runs as the reference and as the changed cell, in a forked process with a trace of its
own, so that torch is imported only once. The traces go under the folder in `sys.argv[1]`.
"""

import os
import sys
import threading
import traceback
from collections import OrderedDict

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self, act=None, scale=1.0):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(32, 64), act or nn.Tanh(), nn.Linear(64, 32)
        self.norm, self.scale = nn.BatchNorm1d(32), scale

    def forward(self, x):
        return self.norm(x + self.scale * self.down(self.act(self.up(x))))


def chain(**modules):
    return nn.Sequential(OrderedDict(modules))


def blocks(**second):
    return chain(first=Block(), second=Block(**second), head=nn.Linear(32, 4))


def data():
    return torch.sin(torch.arange(16 * 32.0) ** 2 % 101).reshape(16, 32)


def train(model, steps=3, rate=0.01, forward=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.MSELoss()((forward or model)(data()), data()[:, :4]).backward()
        optimizer.step()


def scaled_tanh(factor):
    return Apply(lambda x: torch.tanh(x) * factor)


@program
def activation(changed):
    blocks(act=scaled_tanh(1.0001 if changed else 1))(data())


@program
def own_code(changed):
    blocks(scale=1.01 if changed else 1)(data())


@program
def weights(changed):
    model = blocks()
    model.second.down.weight.data += 0.01 * changed
    model(data())


@program
def running_statistics(changed):
    model = blocks()
    model.second.norm.momentum = 0.2 if changed else 0.1
    with torch.no_grad():
        model(data())
        model.eval()(data())


@program
def weights_loaded_later(changed):
    model = blocks().eval()
    model(data())
    model.second.down.bias.data += 0.01 * changed
    model(data())


@program
def optimizer(changed):
    train(blocks(), rate=0.02 if changed else 0.01)


def fine_tune(model, optimizer):
    for _ in range(2):
        optimizer.zero_grad()
        model(data()).square().mean().backward()
        optimizer.step()


@program
def small_steps(changed):
    model = blocks()
    fine_tune(model, torch.optim.Adam(model.parameters(), lr=2e-6 if changed else 1e-6))


@program
def adam_on_rounding_noise(changed):
    model = blocks(act=Apply(lambda x: x / (1 + torch.exp(-x)) if changed else x * x.sigmoid()))
    fine_tune(model, torch.optim.Adam(model.parameters(), lr=1e-5))


@program
def beside_a_mask(changed):
    scores = Apply(lambda x: (x * (1.01 if changed else 1)).masked_fill(x < 0, -1e9))
    chain(first=Block(), scores=scores)(data())


@program
def returns_a_number(changed):
    chain(first=Block(), score=Apply(lambda x: x.abs().sum().item() * (1 + changed)))(data())


@program
def second_result(changed):
    Apply(lambda x: (x, x[: 2 + changed]))(data())


@program
def last_scores_only(changed):
    model = chain(first=Block(), head=Apply(lambda x: x[-1:] if changed else x)).eval()
    model(model(data())[-1:])


def ids(change):
    return Apply(lambda x: torch.arange(50_000, 50_256) + change)


@program
def one_id(changed):
    chain(first=Block(), decode=ids((torch.arange(256) == 7) * changed))(data())


@program
def large_id(changed):
    Apply(lambda x: (x, torch.tensor([2**60 + changed])))(data())


@program
def id_after_a_small_jump(changed):
    decode = ids((torch.arange(256) == 7) * changed)
    chain(act=scaled_tanh(1.0001 if changed else 1), decode=decode)(data())


@program
def given_another_id(changed):
    Apply(lambda x: x.float())(ids((torch.arange(256) == 7) * changed * 100).function(None))


@program
def transposed_shape(changed):
    Apply(lambda x: x.reshape(32, 16) if changed else x)(data())


@program
def one_more_axis(changed):
    Apply(lambda x: x[..., None] if changed else x)(data())


@program
def first_batch_cut(changed):
    lengths = iter([1 if changed else 16, 16])
    model = Apply(lambda x: x[: next(lengths)])
    model(data())
    model(data())


@program
def inner_layout(changed):
    inner = Apply(lambda x: (x[None], torch.arange(4) + 1) if changed else (x, torch.arange(4)))
    chain(inner=inner, outer=Apply(lambda pair: pair[0].reshape(16, 32)))(data())


@program
def many_nodes(changed):
    def slowly(x):
        return sum(torch.tanh(x) / 128 for _ in range(128))

    train(blocks(act=Apply(slowly) if changed else Apply(torch.tanh)))


@program
def in_place_on_one_side(changed):
    train(blocks(act=nn.ReLU(inplace=bool(changed))))


@program
def one_more_result(changed):
    Apply(lambda x: (x, x + 1)[: 1 + changed])(data())


@program
def returns_text(changed):
    chain(first=Block(), label=Apply(lambda x: str(changed)))(data())


@program
def returns_a_list_of_ids(changed):
    Apply(lambda x: {"scores": x, "best": [[50_000, 50_001 + changed]]})(data())


@program
def returns_nothing(changed):
    chain(first=Block(), last=Apply(lambda x: None))(data())


@program
def one_more_last_step(changed):
    scores = blocks()(data())
    if changed:
        nn.Softmax(-1)(scores)


@program
def preprocessing(changed):
    blocks()(data() * (1.01 if changed else 1))


@program
def dropout(changed):
    model = blocks(act=nn.Dropout())
    torch.manual_seed(changed)
    model(data())


@program
def nan(changed):
    blocks(act=Apply(lambda x: (x if changed else x.abs()).sqrt()))(data())


@program
def nan_gradient(changed):
    def root(x):
        return torch.where(x > 0, (x if changed else x.abs()).sqrt(), x * 0)

    train(blocks(act=Apply(root)), steps=1)


@program
def gradient(changed):
    leak = 0.01 * changed
    train(blocks(act=Apply(lambda x: torch.tanh(x) + leak * (x - x.detach()))))


@program
def frozen(changed):
    model = blocks()
    model.head.bias.requires_grad_(not changed)
    train(model, steps=1)


@program
def later_call(changed):
    factors = iter([1, 1, 1.01 if changed else 1])
    train(blocks(act=Apply(lambda x: torch.tanh(x) * next(factors))))


@program
def in_place(changed):
    train(blocks(act=nn.LeakyReLU(0.02 if changed else 0.01, inplace=True)))


@program
def inference_mode(changed):
    model = blocks(act=nn.LeakyReLU(0.02 if changed else 0.01, inplace=True)).eval()
    with getattr(torch, "inference_mode", torch.no_grad)():
        model(data())


@program
def shared(changed):
    factors = iter([1, 1.01 if changed else 1])
    act = Apply(lambda x: torch.tanh(x) * next(factors))
    chain(first=Block(act), second=Block(act))(data())


@program
def called_by_forward(changed):
    blocks(act=scaled_tanh(1.01 if changed else 1)).forward(data())


@program
def called_in_parts(changed):
    model = blocks(act=scaled_tanh(1.01 if changed else 1))
    model.head(model.second(model.first(data())))


def refactored(changed, factor):
    first, second = Block(), Block(scaled_tanh(factor if changed else 1))
    if changed:
        return chain(stem=nn.Identity(), body=chain(a=first, skip=nn.Dropout(0), b=second))
    return chain(first=first, second=second)


@program
def renamed(changed):
    refactored(changed, 1.01)(data())


@program
def renamed_only(changed):
    refactored(changed, 1)(data())


@program
def fused(changed):
    model = blocks(act=Apply(lambda x: x * torch.sigmoid(x)))
    if changed:
        model.second.act = Apply(lambda x: x / (1 + torch.exp(-x)))
        down = model.second.down
        down.forward = lambda x: torch.einsum("bi,oi->bo", x, down.weight) + down.bias
    train(model)


@program
def checkpointed(changed):
    model = blocks()

    def forward(x):
        x = model.first(x)
        return model.head(checkpoint(model.second, x) if changed else model.second(x))

    train(model, forward=forward)


@program
def another_model(changed):
    layers = {"conv": nn.Linear(32, 8), "out": nn.Linear(8, 4)}
    (chain(**layers) if changed else blocks())(data())


@program
def one_more_call(changed):
    model = blocks().eval()
    for number in range(-changed, 2):
        model(data() + number)


@program
def shape(changed):
    model = chain(first=Block(), pool=Apply(lambda x: x[:8] if changed else x), second=Block())
    model(data())


@program
def autocast(changed):
    with torch.cpu.amp.autocast():
        blocks(act=scaled_tanh(1.2 if changed else 1))(data())


@program
def autocast_on_one_side(changed):
    with torch.cpu.amp.autocast(enabled=bool(changed)):
        blocks()(data())


def convolve(changed, factor):
    """TF32 is imitated, by keeping 10 of the 23 bits of each factor's fraction."""

    def rounded(x):
        return torch.from_numpy(((x.detach().numpy().view("i4") + 0x1000) & ~0x1FFF).view("f4"))

    conv = nn.Conv1d(16, 16, 3)
    if changed:
        conv.forward = lambda x: nn.functional.conv1d(rounded(x), rounded(conv.weight), conv.bias)
    chain(conv=conv, act=scaled_tanh(factor if changed else 1))(data()[None])


@program
def tf32(changed):
    convolve(changed, 1)


@program
def tf32_and_a_fault(changed):
    convolve(changed, 1.05)


@program
def compiled_part(changed):
    model = blocks(scale=1.01 if changed else 1)
    model.second = torch.compile(model.second, backend="eager", fullgraph=True)
    train(model)


@program
def thread(changed):
    model = blocks()
    model(data())
    other = threading.Thread(target=model, args=(data() + changed,))
    other.start()
    other.join()


@program
def caught_exception(changed):
    model = blocks(act=scaled_tanh(1.01 if changed else 1))
    try:
        model(torch.ones(2, 3))
    except RuntimeError:
        model(data())


@program
def killed(changed):
    blocks(act=Apply(lambda x: os._exit(0) if changed else torch.tanh(x)))(data())


@program
def no_module(changed):
    data().sum()


@program
def long_run(changed):
    os.environ["REPROMATRIX_TRACE"] = "30"
    train(blocks(), steps=50 if changed else 10)


@program
def late_nan(changed):
    os.environ["REPROMATRIX_TRACE"] = "30"
    factors = iter([1] * 8 + [float("nan") if changed else 1, 1])
    train(blocks(act=Apply(lambda x: torch.tanh(x) * next(factors))), steps=10)


def run(function, changed, output):
    os.makedirs(output)
    open(os.path.join(output, "torch-loaded"), "w").close()
    os.environ["REPROMATRIX_OUTPUT"] = output
    torch.manual_seed(0)
    function(changed)


if __name__ == "__main__":
    needs = {"autocast": hasattr(torch, "autocast"), "compiled": hasattr(torch, "compile")}
    for function in PROGRAMS:
        name = function.__name__
        for changed in (0, 1) if needs.get(name.partition("_")[0], True) else ():
            if os.fork() == 0:
                try:
                    run(function, changed, os.path.join(sys.argv[1], name, str(changed)))
                except Exception:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            assert os.wait()[1] == 0, name
