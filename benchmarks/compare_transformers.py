"""Compares our logits with those of `transformers`, and fails if any differs by 1e-3 or more.

    python benchmarks/compare_transformers.py [MODEL ...]

It needs torch, transformers and the [hf] extra, and fetches the models unless they are cached.
For each model it checks the starting point against the original, and a short LoRA fine-tune
(under scan, which compiles sooner) against its export. `--small` checks other architectures and
settings on small random models.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch
import transformers

from trainer.runs.trained import load_trained

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
TEXT = "A mesh of one device is still a mesh, and 1,024 of them train a café's worth of weights. "
TOLERANCE = 1e-3
SHORT = ["batch_size=1", "data.seq_len=32", "eval_every=null"]
TUNE = ["num_steps=3", "model.scan_layers=true", "learner.optimizer.learning_rate=1e-3"]

SIZES = {
    "vocab_size": 256,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
SMALL = {
    "gpt2_untied": ("gpt2", SIZES | {"tie_word_embeddings": False, "activation_function": "gelu"}),
    "llama3": ("llama", LLAMA | {"head_dim": 16, "rope_scaling": LLAMA3}),
    "llama_biases": ("llama", LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "llama_linear": ("llama", LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "mistral": ("mistral", LLAMA | {"sliding_window": 128}),
}
OWN = ["tiny_lm", "model.dim=32", "model.num_layers=2", "model.params_init.scale=0.2"]
OWN_FORMS = {
    "tiny_lm": ["data.seq_len=128"],
    "tiny_lm as Llama": ["model.rotary.stretch=4", "model.norm=RmsNorm", "model.gated=true"],
}


def trainer(*words):
    done = subprocess.run([sys.executable, "-m", "trainer", *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def ours(workdir):
    """Returns the ids of the text, and our logits for them."""
    trained = load_trained(workdir, [], None)
    ids, model = trained.program.data.codec.encode_prompt(TEXT), trained.program.model

    def logits(variables):
        return model.apply(variables, "logits", np.array([ids]), key=jax.random.key(0)).result

    return ids, np.asarray(jax.jit(logits)(trained.variables))


def theirs(name, ids):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    if report["missing_keys"]:
        sys.exit(f"{name} lacks {report['missing_keys']}.")
    with torch.no_grad():
        return model.eval()(torch.tensor([ids])).logits.numpy()


def compare(title, words, original=None):
    """Trains, and compares with the original if one is given, or else with the export."""
    folder = tempfile.mkdtemp(dir=".")
    workdir, export = f"{folder}/run", f"{folder}/export"
    trainer("train", *words, "data.path=text.txt", "--workdir", workdir)
    ids, logits = ours(workdir)
    if original is None:
        trainer("export", workdir, export, "--format", "hf")
        if transformers.AutoTokenizer.from_pretrained(export)(TEXT)["input_ids"] != ids:
            sys.exit(f"{title}: the exported tokenizer gives other ids.")
    difference = np.abs(logits - theirs(original or export, ids)).max()
    print(f"{title:<56}largest difference {difference:.1e}", flush=True)
    return difference, logits


def pretrained(name, *overrides):
    words = ["finetune", f"model.name={name}", *SHORT, *overrides]
    before, first = compare(name, [*words, "num_steps=0"], original=name)
    after, tuned = compare(f"{name}, LoRA, exported", [*words, *TUNE])
    moved = np.abs(tuned - first).max()
    print(f"  the fine-tune moved a logit by {moved:.1e}", flush=True)
    if moved < 10 * TOLERANCE:
        sys.exit("The fine-tune changed too little to test the merge.")
    return [before, after]


def small_models():
    differences = []
    for index, (name, (kind, settings)) in enumerate(SMALL.items()):
        torch.manual_seed(index)
        config = transformers.AutoConfig.for_model(kind, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for vector in (p for p in model.parameters() if p.ndim == 1):
            vector.data += 0.2 * torch.randn_like(vector)
        model.to(torch.bfloat16).save_pretrained(name, max_shard_size="20KB")
        differences += pretrained(name, "data.tokenizer=null")
    for title, form in OWN_FORMS.items():
        words = [*OWN, *form, "eval_every=null", "num_steps=0"]
        differences.append(compare(f"{title}, exported", words)[0])
    return differences


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, help="hub names or folders")
    parser.add_argument("--small", action="store_true", help="use small random models instead")
    args = parser.parse_args()
    names = [os.path.abspath(name) if os.path.exists(name) else name for name in args.models]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("text.txt").write_text(TEXT * 100, encoding="utf-8")
        found = small_models() if args.small else [d for n in names for d in pretrained(n)]
    if not all(difference < TOLERANCE for difference in found):
        sys.exit(f"Some logits differ by {TOLERANCE} or more.")


if __name__ == "__main__":
    main()
