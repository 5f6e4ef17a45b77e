"""The only code that calls the model. Start reading at `Engine.open`, in engine.py.

What is asked, and what is learnt:
    Query      One input's masker, with its targets and budget.
    Probe      What a few masks showed of one input. A `Prober` makes it, and it is frozen.
    Readout    The map from the model's scores to the outputs being explained, such as a softmax.
    MapReader  Reads the input of the model's last global pooling, which `pooling` finds and `head` checks.

How the model is run. No weight is ever trained here: to *tune* is to choose a dtype and a memory layout for speed.
    Tuning     One such choice.
    Variant    The model made ready for a tuning, or as the user gave it. A copy's weights live in a `Replica`.
    Runner     A variant as a function from a batch to scores, compiled or not.
    Batcher    Renders masks, and feeds them to a runner one batch at a time.

Shapes: D features, T targets, C columns of scores, M masks, and B rows in a batch. A model *call* is one row. A game's
*ends* are its two masks that keep all features and none.
"""
