"""The layers of a model, read from the order of its kernels. docs/limits.md says how well that works.

    lookup norm matmul ATTENTION matmul norm matmul activation matmul norm matmul ATTENTION ...
           `- lead --'  core     `-------------- tail --------------' `- lead --'  core

1. sequence.py writes the kernels as a text of letters, and cuts it at the *cores*: attention itself, or a mixer.
   plain_text.py first rewrites adapters, mixers and adaptive norms, so that their layers read as plain ones.
2. layer.py reads the *stretch* between two cores as the *tail* of one layer and the *lead* of the next.
3. habits.py learns what is usual in this model, and so finds the stretches in which a *pass* through the layers ends.
4. outside.py reads what lies between two passes: the head, the optimizer and the embedding.
5. stretches.py joins these into one reading of each distinct stretch, and passes.py spreads that over all kernels.
6. fit.py gives up the layers that do not fit, and blocks.py finds what repeats in the rest.
7. structure.py makes modules of the result, and period.py makes steps.
"""
