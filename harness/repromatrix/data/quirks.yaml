# What some packages' Python code does, which their libraries do not tell. Each entry names the
# releases, and was read from their source.

# It refuses to be imported beside a torch for another minor version of CUDA (_check_cuda_version).
needs_same_cuda_minor: {torchaudio: "<2.11.1", torchvision: "<0.16"}

# With no library for the framework's CUDA, it loads the nearest of that major (cextension.py).
takes_nearest_cuda: {bitsandbytes: ">=0.50"}

# It does not pick its Hopper kernels on a newer GPU (ops/fmha/flash3.py).
guards_newer_gpus: {xformers: ">=0.0.33"}
