"""TreeSHAP against brute-force Shapley values of each model's own margins."""

import itertools
import math

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import ensemble, tree
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

import gpuxai
from gpuxai import TabularExplainer

FEW = {"n_estimators": 8, "random_state": 0}
XGB = FEW | {"max_depth": 4, "n_jobs": 1}
LGBM = FEW | {"min_child_samples": 5, "n_jobs": 1, "verbose": -1}
HIST = {"max_iter": 8, "min_samples_leaf": 5, "random_state": 0}


def numbers(missing=False):
    """Tenths, which float32 cannot hold, and which often are the thresholds themselves."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 4)).round(1)
    amounts = rows[:, 0] * rows[:, 1] + np.sin(2 * rows[:, 2]) + rows[:, 3] + rng.normal(size=300) / 4
    if missing:
        rows[rng.random(rows.shape) < 0.15] = np.nan
    return rows, amounts


def labels(amounts, n_classes):
    return np.digitize(amounts, np.quantile(amounts, np.arange(1, n_classes) / n_classes))


def margins_of(model):
    """From rows to `[N, C]`, by the library's own public calls."""

    def margins(rows):
        if isinstance(model, xgboost.Booster):
            scores = model.predict(xgboost.DMatrix(rows, enable_categorical=True), output_margin=True)
        elif isinstance(model, xgboost.XGBModel):
            scores = model.predict(rows, output_margin=True)
        elif isinstance(model, lightgbm.LGBMModel | lightgbm.Booster):
            is_forest = getattr(model, "boosting_type", "") == "rf"
            scores = model.predict(rows, raw_score=not is_forest)
        elif getattr(model, "loss", "") in ("poisson", "gamma"):
            scores = np.log(model.predict(rows))
        else:
            name = next(name for name in ("decision_function", "predict_proba", "predict") if hasattr(model, name))
            scores = getattr(model, name)(rows)
        return scores.reshape(len(scores), -1).astype(float)

    return margins


def shapley(worth, n_features):
    """The values `[D, C]` of a function from a mask to `[C]`."""
    worths = {mask: worth(np.array(mask)) for mask in itertools.product((False, True), repeat=n_features)}
    values = np.zeros((n_features, len(worths[(False,) * n_features])))
    for mask, feature in itertools.product(worths, range(n_features)):
        if not mask[feature]:
            gain = worths[(*mask[:feature], True, *mask[feature + 1 :])] - worths[mask]
            values[feature] += gain / (n_features * math.comb(n_features - 1, sum(mask)))
    return values


def mixed(row, background, kept):
    if isinstance(background, np.ndarray):
        return np.where(kept, row, background).astype(background.dtype)
    repeated = row.iloc[[0] * len(background)].set_axis(background.index)
    return background.assign(**{name: repeated[name] for name in background.columns[kept]})


def assert_exact(model, background, rows, *, weights=None, owners=None, given=lambda table: table, **options):
    explainer = TabularExplainer(model, given(background), weights=weights, **options)
    margins = margins_of(model)
    owners = np.arange(background.shape[1]) if owners is None else np.array(owners)
    tolerance = 1e-5 if "xgboost" in type(model).__module__ else 1e-10
    for index, result in enumerate(explainer.explain_many(given(rows), "tree")):

        def worth(mask, index=index):
            return np.average(margins(mixed(rows[index : index + 1], background, mask[owners])), 0, weights)

        n_features = owners.max() + 1
        expected = np.vstack([shapley(worth, n_features), worth(np.zeros(n_features, bool))])
        if expected.shape[1] == 1 and result.output in ("log_odds", "margin") and result.record.mirrored:
            expected = np.hstack([-expected, expected])
        found = np.append(result.values[0], result.base[0])
        assert_allclose(found, expected[:, result.targets[0]], atol=tolerance, rtol=0)
    return result


@pytest.mark.parametrize(
    ("model", "n_classes", "units"),
    [
        (tree.DecisionTreeClassifier(random_state=0), 3, "probability"),
        (tree.ExtraTreeRegressor(random_state=0), 0, "raw"),
        (ensemble.RandomForestClassifier(**FEW, class_weight="balanced"), 2, "probability"),
        (ensemble.ExtraTreesClassifier(**FEW), 3, "probability"),
        (ensemble.RandomForestRegressor(**FEW), 0, "raw"),
        (ensemble.HistGradientBoostingClassifier(**HIST), 2, "log_odds"),
        (ensemble.HistGradientBoostingClassifier(**HIST, early_stopping=True), 3, "margin"),
        (ensemble.HistGradientBoostingRegressor(**HIST, loss="poisson"), 0, "log output"),
        (xgboost.XGBClassifier(**XGB), 2, "log_odds"),
        (xgboost.XGBClassifier(**XGB), 3, "margin"),
        (xgboost.XGBClassifier(**XGB, multi_strategy="multi_output_tree"), 3, "margin"),
        (xgboost.XGBClassifier(**XGB, booster="dart", rate_drop=0.5), 3, "margin"),
        (xgboost.XGBRFClassifier(**XGB), 3, "margin"),
        (xgboost.XGBRegressor(**XGB, objective="reg:gamma"), 0, "log output"),
        (xgboost.XGBRegressor(**XGB, tree_method="exact", gamma=20, missing=0.1), 0, "raw"),
        (lightgbm.LGBMClassifier(**LGBM), 2, "log_odds"),
        (lightgbm.LGBMClassifier(**LGBM, boosting_type="dart"), 3, "margin"),
        (lightgbm.LGBMRegressor(**LGBM, objective="tweedie"), 0, "log output"),
        (lightgbm.LGBMRegressor(**LGBM, zero_as_missing=True), 0, "raw"),
        (lightgbm.LGBMRegressor(**LGBM, boosting_type="rf", subsample=0.5, subsample_freq=1), 0, "raw"),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("fitted_with_missing", [False, True])
def test_values_are_exact_on_thresholds_and_missing_values(model, n_classes, units, fitted_with_missing):
    rows, amounts = numbers(fitted_with_missing)
    if model.get_params().get("missing") == 0.1:
        rows = np.nan_to_num(rows, nan=0.1)
    model.fit(rows, labels(amounts, n_classes) if n_classes else np.exp(amounts / 2))
    rows, _ = numbers(missing=True)
    rows[::3] += 0.05  # halfway between two values, where scikit-learn and LightGBM split
    assert assert_exact(model, rows[:70], rows[100:104]).output == units


@pytest.mark.parametrize(
    ("model", "n_classes", "units"),
    [
        (ensemble.GradientBoostingClassifier(**FEW), 3, "margin"),
        (ensemble.GradientBoostingClassifier(**FEW, loss="exponential", learning_rate=3), 2, "margin"),
        (ensemble.GradientBoostingRegressor(**FEW, loss="huber", init="zero"), 0, "raw"),
    ],
)
def test_gradient_boosting_is_exact(model, n_classes, units):
    rows, amounts = numbers()
    model.fit(rows, labels(amounts, n_classes) if n_classes else amounts)
    assert assert_exact(model, rows[:30], rows[100:103] + 0.05).output == units


def test_histogram_boosting_is_exact_on_breast_cancer():
    rows, diagnoses = load_breast_cancer(return_X_y=True)
    model = ensemble.HistGradientBoostingClassifier(random_state=0).fit(rows, diagnoses)
    margins = model.decision_function(rows)
    results = list(TabularExplainer(model, rows[:100]).explain_many(rows[100:160], "tree", targets=1))
    assert_allclose([one.values.sum() for one in results], margins[100:160] - margins[:100].mean(), atol=1e-10)
    assert_allclose([one.base.item() for one in results], margins[:100].mean(), atol=1e-10)
    # Brute force needs few features, so here the 30 columns form five.
    groups = [list(range(start, start + 6)) for start in range(0, 30, 6)]
    assert_exact(model, rows[:20], rows[100:103], owners=np.arange(30) // 6, groups=groups)


def towns():
    rng = np.random.default_rng(0)
    names = [f"town {index}" for index in rng.permutation(40)]  # more than a word of bits, and not in order
    table = pd.DataFrame(
        {
            "age": rng.integers(20, 70, 600),
            "town": pd.Categorical(rng.choice([*names, None], 600), names),
            "rate": rng.normal(size=600).round(1),
            "floor": pd.Categorical(rng.choice([70, 5, 9], 600), [70, 5, 9]),
        }
    )
    return table, np.sin(table.town.cat.codes * 7.0) * (1 + table.rate) + (table.floor == 5) + table.age / 50


CATEGORICAL = [
    ensemble.HistGradientBoostingClassifier(**HIST),
    xgboost.XGBClassifier(**XGB, enable_categorical=True),
    lightgbm.LGBMClassifier(**LGBM, min_data_per_group=5, cat_smooth=1),
]


@pytest.mark.parametrize("model", CATEGORICAL, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_splits_on_pandas_categories_are_exact(model, n_classes):
    table, amounts = towns()
    model = clone(model).fit(table, labels(amounts, n_classes))
    rows = pd.concat([table[100:102], table[table.town.isna()][:1]])
    assert assert_exact(model, table[:70], rows).values[0, 1] != 0
    # The model goes by each category's name, and not by its code in the frame at hand.
    recoded = table.assign(town=table.town.cat.reorder_categories(sorted(table.town.cat.categories)))
    assert_exact(model, recoded[:20], recoded[100:101])


def test_integer_codes_as_categories_are_exact():
    table, amounts = towns()
    rows = np.stack([table.rate, table.town.cat.codes + 1, table.age], 1).astype(float)
    unseen = np.array([[0.5, 77, 30], [0.5, np.nan, 30], rows[100]])
    for model in [
        ensemble.HistGradientBoostingRegressor(**HIST, categorical_features=[1]).fit(rows, amounts),
        xgboost.XGBRegressor(**XGB, enable_categorical=True, feature_types=["q", "c", "q"]).fit(rows, amounts),
        lightgbm.LGBMRegressor(**LGBM, min_data_per_group=5).fit(rows, amounts, categorical_feature=[1]),
    ]:
        assert_exact(model, rows[:20], unseen)


def test_a_polars_background_is_exact():
    table, amounts = towns()
    table = table[["age", "town", "rate"]]
    for model, columns in [
        (ensemble.HistGradientBoostingRegressor(**HIST), ["age", "town", "rate"]),
        (ensemble.RandomForestRegressor(**FEW), ["age", "rate"]),
        (xgboost.XGBRegressor(**XGB), ["age", "rate"]),
    ]:
        known = table[table.town.notna()][columns]
        model.fit(pl.from_pandas(known), amounts[known.index])
        assert_exact(model, known[:20], known[100:102], given=pl.from_pandas)


@pytest.mark.parametrize(
    "model", [ensemble.RandomForestRegressor(**FEW), xgboost.XGBRegressor(**XGB), lightgbm.LGBMRegressor(**LGBM)]
)
def test_sparse_rows_are_exact(model):
    """To XGBoost an entry that is not stored is missing, and to the others it is zero."""
    rows, amounts = numbers()
    rows[np.abs(rows) < 0.6] = 0
    model.fit(sparse.csr_matrix(rows), amounts)
    result = TabularExplainer(model, sparse.csr_matrix(rows[:20])).explain(sparse.csr_matrix(rows[100:101]), "tree")
    expected = shapley(lambda mask: model.predict(sparse.csr_matrix(mixed(rows[100], rows[:20], mask))).mean()[None], 4)
    assert_allclose(result.values[0], expected[:, 0], atol=1e-5)


def test_early_stopping_leaves_out_the_trees_that_the_model_does():
    rows, amounts = numbers()
    held_out = [(rows[200:], amounts[200:])]
    options = {"n_estimators": 60, "learning_rate": 0.9}
    boosted = xgboost.XGBRegressor(**XGB | options, early_stopping_rounds=3)
    boosted.fit(rows[:200], amounts[:200], eval_set=held_out, verbose=False)
    assert boosted.best_iteration + 1 < boosted.get_booster().num_boosted_rounds()
    light = lightgbm.train(
        {"learning_rate": 0.9, "verbose": -1, "early_stopping_round": 3, "num_threads": 1},
        lightgbm.Dataset(rows[:200], amounts[:200]),
        valid_sets=[lightgbm.Dataset(*held_out[0])],
        keep_training_booster=True,
    )
    assert light.best_iteration < light.num_trees()
    for model in (boosted, boosted.get_booster(), light):
        assert_exact(model, rows[:20], rows[100:102])


@pytest.mark.parametrize("model", CATEGORICAL[1:], ids=lambda model: type(model).__name__)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_bare_booster_is_exact(model, n_classes):
    table, amounts = towns()
    model = clone(model).fit(table, labels(amounts, n_classes))
    booster = model.get_booster() if isinstance(model, xgboost.XGBModel) else model.booster_
    assert_exact(booster, table[:20], table[100:102])


def test_a_large_weighted_background_and_many_rows_are_exact():
    rows, amounts = numbers()
    model = ensemble.RandomForestRegressor(n_estimators=2, random_state=0).fit(rows[:, :2], amounts)
    weights = np.random.default_rng(0).random(300)
    assert_exact(model, rows[:, :2], rows[:70, :2] + 0.05, weights=weights, batch_size=130)


def test_a_tree_of_over_32_767_nodes_and_one_of_none_are_exact():
    rows = np.random.default_rng(0).normal(size=(17_000, 4))
    assert_exact(tree.DecisionTreeRegressor().fit(rows[:, :3], rows[:, 3]), rows[:20, :3], rows[50:51, :3])
    for model in (tree.DecisionTreeRegressor(), lightgbm.LGBMRegressor(**LGBM), xgboost.XGBRegressor(**XGB)):
        model.fit(rows[:50], np.full(50, 3.0))
        for method in ("tree", gpuxai.Tree(background=False)):
            result = TabularExplainer(model, rows[:5]).explain(rows[9], method)
            assert (result.values.abs().max(), result.base.item()) == (0, pytest.approx(3))


def test_each_of_several_outputs_has_its_own_values():
    rows, amounts = numbers()
    for model in (ensemble.RandomForestRegressor(**FEW), xgboost.XGBRegressor(**XGB)):
        model.fit(rows, np.stack([amounts, rows[:, 0]], 1))
        result = TabularExplainer(model, rows[:20]).explain(rows[100], "tree", target=[1, 0])
        expected = shapley(lambda mask, model=model: model.predict(mixed(rows[100], rows[:20], mask)).mean(0), 4)
        assert_allclose(result.values, expected.T[::-1], atol=1e-5)


def test_without_a_background_the_values_are_the_libraries_own():
    table, amounts = towns()
    classes = labels(amounts, 3)
    boosted, light = (clone(model).fit(table, classes) for model in CATEGORICAL[1:])
    rows = table[:70]
    contributions = {
        boosted: boosted.get_booster().predict(xgboost.DMatrix(rows, enable_categorical=True), pred_contribs=True),
        light: light.predict(rows, pred_contrib=True).reshape(70, 3, 5),
    }
    for model, expected in contributions.items():
        results = TabularExplainer(model, table[:5]).explain_many(rows, gpuxai.Tree(background=False), targets=2)
        assert_allclose([np.append(one.values, one.base) for one in results], expected[:, 2], atol=1e-5)


def test_without_a_background_a_deep_forest_agrees_with_shap():
    shap = pytest.importorskip("shap")
    rows, amounts = numbers()
    model = ensemble.RandomForestRegressor(**FEW).fit(rows, amounts)
    result = TabularExplainer(model, rows[:5]).explain(rows[9], gpuxai.Tree(background=False))
    assert_allclose(result.values[0], shap.TreeExplainer(model).shap_values(rows[9]), atol=1e-10)


class Squared(ensemble.RandomForestRegressor):
    def predict(self, rows):
        return super().predict(rows) ** 2


@pytest.mark.parametrize("method", ["tree", gpuxai.Tree(background=False)])
@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Squared(**FEW), "do not add up"),
        (ensemble.GradientBoostingRegressor(**FEW, init=LinearRegression()), "do not add up"),
        (lightgbm.LGBMRegressor(**LGBM, reg_sqrt=True), "do not add up"),
        (lightgbm.LGBMRegressor(**LGBM, linear_tree=True), "linear_tree"),
        (xgboost.XGBRegressor(booster="gblinear"), "cannot read"),
        (ensemble.IsolationForest(**FEW), "do not add up"),
        (make_pipeline(tree.DecisionTreeRegressor()), "cannot read a Pipeline"),
    ],
)
def test_what_cannot_be_exact_is_refused(model, cause, method):
    rows, amounts = numbers()
    with pytest.raises((ValueError, TypeError), match=f"{cause}.*'shap'"):
        TabularExplainer(model.fit(rows, amounts), rows[:20]).explain(rows[0], method)


def test_a_classifiers_predict_is_refused():
    """Even where the forest is unanimous, so that its votes and its probabilities are the same on whole rows."""
    rows, amounts = numbers()
    model = ensemble.ExtraTreesClassifier(**FEW).fit(rows, amounts > 0)
    with pytest.raises(ValueError, match="classifier itself"):
        TabularExplainer(model.predict, rows[:20]).explain(rows[30], "tree")
