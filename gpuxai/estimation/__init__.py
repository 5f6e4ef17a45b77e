"""Estimating SHAP, LIME and Banzhaf values from a sample of masks, with standard errors.

All three are weighted linear fits of a game's outputs on its masks, and differ only in the weights. To read the
package, start at `rounds.estimate`, which uses the rest in this order:

    distributions, sampling    the weight of each mask, and how a sample is drawn
    background_groups          for tables: masks of its own for each background row
    estimators                 the choice between the next two, and the `Attribution` made of the result
    regression                 plain weighted least squares, with its variance
    surrogate                  a lower error for the same calls, by `links`, `gaussian_process` and `covariance`

`selection`, `penalties` and `nonlinear` fit sparser or richer models afterwards, with no more calls.
"""
