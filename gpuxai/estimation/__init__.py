"""Estimating SHAP, LIME and Banzhaf values from a sample of masks, with standard errors.

All three are weighted linear fits of a game's outputs on its masks, and differ only in the weights. To read the
package, start at `rounds.estimate`, which uses the rest in this order:

    growing                    each game's masks and outputs, as they grow
    distributions, sampling    the weight of each mask, and how a sample is drawn
    size_sampling              more masks of the sizes at which the output varies
    background_groups          for tables: masks of its own for each background row
    grouping                   those rows' groups; of a large background, `background_sample` draws some
    balancing                  weights that leave those rows no common bias
    estimators                 the choice between `regression` and `refinement`, and the `Attribution` of the result
    regression                 plain weighted least squares, with held-out residuals
    uncertainty                its variance, and the error bars made of that
    refinement                 a lower error for the same calls, from these:
      surrogate                  a model of the game: `links`, and one `gaussian_process` or also a `map_process`
      covariance, learning       those processes' covariance, and its hyperparameters
      marginals                  the surrogate's values
      moments                    the values of its residuals
      surrogate_error            the error bars

`selection`, `penalties` and `nonlinear` fit sparser or richer models afterwards, with no more calls.

Shapes use these letters throughout the package:

    G  inputs that are solved together         K  class logits that the evaluator gives
    M  masks in a sample                       P  columns that the surrogate predicts
    N  training masks: the first N of the M    F  fit targets: columns that it learns its covariance from
    B  masks in a block, or any other masks    R  background rows that are used
    D  features                                J  groups of those rows
    E  edges                                   V  control variates
    T  targets                                 C  cells of a feature map, each with R channels

Four words have one meaning each:

    pair     two masks that are drawn together, in rows 2i and 2i + 1; see `Sample`
    edge     two features taken together, such as neighbouring regions
    ends     the first pair, all kept and none kept, or the outputs on it
    valid    not padding; inputs of different sizes are padded with zeros to one shape
"""
