"""Compares `trainer plan` with the real state, and with XLA's memory analysis of the real step.

    python benchmarks/plan_accuracy.py [CASE ...]

It prints a Markdown table. The cases are in float32, because XLA:CPU widens bfloat16. With
`--llama [path=value ...]` it instead compiles llama_8b's step for 64 devices, and does not run it.
"""

import resource
import sys
import time

import jax

import trainer
from trainer.runs.dispatch import Repeated
from trainer.runs.planning import plan
from trainer.runs.program import Program

DEVICES = 8
LLAMA = "model.gated=true model.activation=silu model.norm=RmsNorm model.rotary=Rotary"
LLAMA += " model.tie_embeddings=false model.num_heads=8 model.num_kv_heads=2 model.scan_layers=true"
MEDIUM = "model.dim=256 model.num_layers=6 data.seq_len=256 batch_size=32"
LARGE = f"{LLAMA} model.dim=512 model.num_layers=8 model.vocab_size=16384 data.seq_len=512"
CASES = {
    "small": "batch_size=96",
    "small, replicated": "batch_size=96 mesh.replica=8",
    "medium": f"{MEDIUM} model.scan_layers=true mesh.replica=2 mesh.mdl=2",
    "medium, microbatches": f"{MEDIUM} model.scan_layers=true microbatches=4",
    "medium, remat=dots": f"{MEDIUM} model.scan_layers=true model.remat=dots",
    "large": f"{LARGE} batch_size=16 mesh.mdl=2",
    "large, remat=full": f"{LARGE} batch_size=16 mesh.mdl=2 model.remat=full",
}


def held(tree):
    """Returns the bytes that the first device has of some arrays."""
    return sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(tree))


def compiled_bytes(program):
    """Compiles the step, and returns what XLA says that it needs on a device."""
    found = Repeated(program, train=True).compiled.result().memory_analysis()
    new_outputs = found.output_size_in_bytes - found.alias_size_in_bytes
    return found.argument_size_in_bytes + found.temp_size_in_bytes + new_outputs


def compile_llama(overrides):
    jax.config.update("jax_num_cpu_devices", 64)
    for layers in (4, 32):
        params = trainer.load_config("llama_8b", f"model.num_layers={layers}", *overrides)
        started = time.process_time()
        total = compiled_bytes(Program(params))
        seconds = time.process_time() - started
        planned = plan(params, 64)["bytes_per_device"]["total"]
        print(
            f"{layers} layers: traced and compiled in {seconds:.1f} CPU-seconds. "
            f"Planned {planned / 2**30:.1f} GiB, XLA {total / 2**30:.1f} GiB."
        )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MiB")


def compare(params, devices=DEVICES):
    """Returns the plan, and the real bytes under the plan's names."""
    program = Program(params)
    state = program.make_state({})
    real = {
        "variables": held(state.mdl_vars),
        "optimizer": held(state) - held(state.mdl_vars),
        "total": compiled_bytes(program),
    }
    return plan(params, devices), real


def main():
    jax.config.update("jax_platforms", "cpu")
    if sys.argv[1:2] == ["--llama"]:
        return compile_llama(sys.argv[2:])
    jax.config.update("jax_num_cpu_devices", DEVICES)
    print("| Case | Parameters | Variables | Optimizer | Planned total | XLA's total | Error |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in sys.argv[1:] or CASES:
        planned, real = compare(trainer.load_config("tiny_lm", *CASES[name].split()))
        ours = planned["bytes_per_device"]
        state = [
            f"{real[key]:,} " + ("(exact)" if ours[key] == real[key] else f"(plan: {ours[key]:,})")
            for key in ("variables", "optimizer")
        ]
        totals = [f"{side['total'] / 2**20:.1f} MiB" for side in (ours, real)]
        error = f"{ours['total'] / real['total'] - 1:+.0%}"
        cells = [name, f"{planned['parameters']:,}", *state, *totals, error]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
