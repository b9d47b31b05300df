"""`sockeye-train` on a made-up corpus, for the Sockeye cases."""

import sys

import numpy as np
from sockeye import __version__, train

TINY_MODEL = (
    "--num-layers 1 --num-embed 16 --transformer-model-size 16"
    " --transformer-attention-heads 2 --transformer-feed-forward-num-hidden 32"
)


def train_on_random_text(options, sentences, longest, vocabulary):
    random = np.random.RandomState(0)
    for name, size in (("train", sentences), ("dev", 8)):
        with open(name, "w") as file:
            for length in random.randint(3, longest, size):
                print(*(f"w{word}" for word in random.randint(0, vocabulary, length)), file=file)
    if __version__ < "3":
        options += " --lock-dir ."
    elif "--use-cpu" not in options:
        import torch

        torch.cuda.init()  # if this fails, Sockeye would train on the CPU for hours
    sys.argv[1:] = f"-s train -t train -vs dev -vt dev -o model {options}".split()
    train.main()
