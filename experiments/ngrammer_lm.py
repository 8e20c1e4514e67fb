"""tiny_lm with N-grammer embeddings, whose tables Adagrad trains.

The n-grams are of token ids. For those of a vector quantizer's codes, add
model.ngrammer.quantizer.num_latent_classes=64, and perhaps its num_groups and latent_dim.
"""

import trainer
from trainer import layers, learners, optimizers


def ngrammer_lm() -> trainer.Params:
    p = trainer.load_config("tiny_lm")
    p.model.ngrammer = layers.Ngrammer.Params()
    main = p.learner.optimizer
    tables = optimizers.Adagrad.Params().Set(
        learning_rate=0.1, initial_accumulator_value=1e-6, lr_schedule=main.lr_schedule
    )
    p.learner = learners.MultiOptimizerLearner.Params().Set(
        optimizer=main, auxiliary_optimizers=[tables], auxiliary_regex=["ngram_table"]
    )
    return p
