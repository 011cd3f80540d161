"""A recogniser's whole job, in a new process that has yet to load Dynamo and to capture."""

import contextlib
import json
import subprocess
import sys

import torch

import attnfast
from benchmarks.processes import ENVIRONMENT, HERE
from benchmarks.whole_decoders import WORKLOADS, results

NAME = "mask from floats, 3 batches, inference"
ROUNDS = 22  # about 15 s in eager, on two recent cores


def workload_on(device):
    torch.manual_seed(0)
    with torch.device(device):
        return WORKLOADS[NAME]()


@contextlib.contextmanager
def ready(contender, device, rounds):
    """Start the process. Yields a function that runs the job and gives its last batch's logits."""
    if contender == "fused":  # so that Python has cached the bytecode, as an install does
        subprocess.run(
            [sys.executable, "-c", "import attnfast.capture.compiler"],
            cwd=HERE,
            env=ENVIRONMENT,
            check=True,
        )
    command = [sys.executable, "-m", __name__, contender, str(device), str(rounds)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=HERE, env=ENVIRONMENT, text=True, **pipes) as process:
        process.stdout.readline()

        def run():
            print(file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield run


def main(contender, device, rounds):
    torch.backends.cudnn.allow_tf32 = False  # or outputs would not compare
    workload = workload_on(device)
    input("ready\n")
    block = attnfast.fused if contender == "fused" else contextlib.nullcontext
    for seed in range(int(rounds)):
        _, logits = results(NAME, workload, workload.model, block, seed)
    print(json.dumps(logits.tolist()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
