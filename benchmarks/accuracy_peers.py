"""What a user would try in place of a job, for the accuracy benchmark."""

import lightgbm
import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from sklearn import ensemble, linear_model, metrics
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_union

from accuracy_data import Part


def lightgbm_error(train: pd.DataFrame, test: pd.DataFrame, label: str, seed: int) -> float:
    """The log loss or the RMSE: native categories, a rate of 0.05, stopped early on a tenth of the training rows."""
    rows = pd.concat([train, test], ignore_index=True)
    y, x = rows.pop(label), rows.astype(dict.fromkeys(rows.select_dtypes(exclude="number"), "category"))
    x, is_regression = x.set_axis(range(x.shape[1]), axis=1), pd.api.types.is_numeric_dtype(y)
    y = y if is_regression else pd.Series(pd.factorize(y, sort=True)[0])
    fitted, held = train_test_split(np.arange(len(train)), test_size=0.1, random_state=seed)
    kind = lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier
    model = kind(n_estimators=3000, learning_rate=0.05, random_state=seed, verbose=-1, n_jobs=1)
    stopping = lightgbm.early_stopping(50, verbose=False)
    model.fit(x.iloc[fitted], y[fitted], eval_X=x.iloc[held], eval_y=y[held], callbacks=[stopping])
    x, y = x[len(train) :], y[len(train) :]
    if is_regression:
        return metrics.root_mean_squared_error(y, model.predict(x))
    return metrics.log_loss(y, model.predict_proba(x), labels=model.classes_)


def tf_idf_accuracy(train: pd.DataFrame, test: pd.DataFrame) -> float:
    """Logistic regression on words, pairs of words and runs of 2 to 5 characters, with C by cross-validation."""
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    both = make_union(words, TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True))
    model = GridSearchCV(linear_model.LogisticRegression(max_iter=300), {"C": [1, 4, 16]}, cv=3)
    return model.fit(both.fit_transform(train.text), train.y).score(both.transform(test.text), test.y)


def forecast_errors(train: np.ndarray, test: np.ndarray, window: int, horizon: int, season: int) -> dict[str, float]:
    """Mean squared errors on series of (rows, columns). One ridge regression serves all, on windows less their mean."""
    (x, y), (past, future) = (
        np.hsplit(sliding_window_view(rows, window + horizon, 0).reshape(-1, window + horizon), [window])
        for rows in (train, test)
    )
    level, later_level = x.mean(axis=1, keepdims=True), past.mean(axis=1, keepdims=True)
    ridge = linear_model.RidgeCV(np.logspace(-3, 4, 8)).fit(x - level, y - level)
    forecasts = {
        "ridge": ridge.predict(past - later_level).reshape(future.shape) + later_level,
        "the last value": past[:, -1:],
        "the last season": past[:, -season + np.arange(horizon) % season],
    }
    return {name: float(np.mean(np.square(values - future))) for name, values in forecasts.items()}


def errors_with_known_inputs(train: pd.DataFrame, test: pd.DataFrame, window: int, horizon: int) -> dict[str, float]:
    """Mean squared errors of a model for each step, on the window less its mean, its holidays and that step's date."""

    def examples(rows: pd.DataFrame, step: int) -> tuple[np.ndarray, np.ndarray]:
        values, holidays = (sliding_window_view(part, window + horizon) for part in (rows.riders, rows.holiday != ""))
        level, ahead = values[:, :window].mean(axis=1, keepdims=True), rows[window + step :][: len(values)]
        names = ahead.holiday.to_numpy()[:, None] == train.holiday.unique().astype(object)
        dates = np.column_stack([np.eye(7)[ahead.day.dt.day_of_week], ahead.day.dt.day_of_year / 365])
        return np.hstack([values[:, :window] - level, holidays, names, dates]), values[:, window + step] - level[:, 0]

    models = {
        "ridge": linear_model.RidgeCV(np.logspace(-3, 4, 8)),
        "LightGBM": lightgbm.LGBMRegressor(n_estimators=300, learning_rate=0.05, verbose=-1, n_jobs=1),
    }
    parts = [(examples(train, step), examples(test, step)) for step in range(horizon)]
    return {
        name: float(np.mean([np.square(model.fit(*fitted).predict(x) - y) for fitted, (x, y) in parts]))
        for name, model in models.items()
    }


def scikit_learn(train: Part, test: Part, regression: bool) -> dict[str, float]:
    """The better of its default linear model and its default forest, for each metric."""
    x, y = test
    if regression:
        models = linear_model.LinearRegression(), ensemble.RandomForestRegressor(random_state=0)
        return {"rmse": min(metrics.root_mean_squared_error(y, model.fit(*train).predict(x)) for model in models)}
    models = linear_model.LogisticRegression(), ensemble.RandomForestClassifier(random_state=0)
    return {
        "accuracy": max(model.fit(*train).score(x, y) for model in models),
        "roc_auc": max(metrics.roc_auc_score(y, model.predict_proba(x)[:, 1]) for model in models),
    }
